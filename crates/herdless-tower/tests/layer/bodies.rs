use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use http_body_util::channel::{Channel, Sender};
use tokio::time::{Instant, sleep};

use crate::support::*;

fn stream<F: Future<Output: Send> + Send + 'static>(
    write: impl FnOnce(Sender<Bytes, io::Error>) -> F,
) -> Body {
    let (sender, body) = Channel::new(1);
    tokio::spawn(write(sender));
    Body::new(body)
}

/// Gives "tick" at once, and again after each pause.
fn ticks(count: usize, pause: Duration) -> Body {
    stream(async move |mut sender| {
        for _ in 0..count {
            if sender.send_data("tick".into()).await.is_err() {
                break;
            }
            sleep(pause).await;
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_streamed_body_is_shared_even_if_its_own_client_does_not_read_it() {
    for (fields, pause) in [(&[FRESH][..], CALL), (&[FRESH, ("content-length", "12")], CALL * 10)] {
        let site = Site::new(move |_, _| respond(200, fields, ticks(3, pause)));
        let (unread, others) =
            tokio::join!(site.open(request("GET", "/", &[])), site.crowd(20, &[]));
        assert!(others.iter().all(|got| got.body == "tickticktick"));
        assert_eq!(unread.unwrap().collect().await.unwrap().to_bytes(), "tickticktick");
        assert_eq!(site.calls(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_endless_stream_is_not_held_up() {
    let events = [FRESH, ("content-type", "text/event-stream")];
    for (fields, longest_wait) in [(events, CALL * 3), ([FRESH, FRESH], CALL * 13)] {
        let site = Site::new(move |_, _| respond(200, &fields, ticks(usize::MAX, CALL)));
        let began = Instant::now();
        let listen = async || {
            let mut body = site.open(request("GET", "/", &[])).await.unwrap().into_body();
            let mut times = Vec::new();
            for _ in 0..30 {
                assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "tick");
                times.push(began.elapsed());
            }
            times
        };
        let (first, second) = tokio::join!(listen(), listen());
        assert!((1..).zip(first).all(|(tick, time)| time < CALL * tick + CALL / 2));
        assert!(second[0] < longest_wait, "{second:?}");
        assert!(site.layer.cache().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn no_more_than_the_limit_is_read_ahead_of_the_client() {
    let written = Arc::new(AtomicUsize::new(0));
    let counter = written.clone();
    let site = Site::behind(layer().max_body(10_000), move |_, _| {
        let counter = counter.clone();
        let body = stream(async move |mut sender| {
            for part in 0..=255 {
                sender.send_data(vec![part; 1000].into()).await.unwrap();
                counter.fetch_add(1000, Ordering::Relaxed);
            }
        });
        respond(200, &[FRESH], body)
    });
    let response = site.open(request("GET", "/", &[])).await.unwrap();
    pass(5).await;
    assert!(written.load(Ordering::Relaxed) <= 12_000);
    let whole: Vec<u8> = (0..=255).flat_map(|part| [part; 1000]).collect();
    assert!(response.collect().await.unwrap().to_bytes() == whole);
    assert!(site.layer.cache().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_limit_is_the_longest_body_that_is_stored() {
    for (length, calls) in [(0, 1), (100, 1), (101, 3)] {
        let page = move || "x".repeat(length);
        let site = Site::behind(layer().max_body(100), move |_, _| respond(200, &[FRESH], page()));
        assert!(site.crowd(3, &[]).await.iter().all(|got| got.body == page()));
        assert_eq!(site.calls(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_body_fails_for_its_client_and_is_not_stored() {
    let site = Site::new(|_, call| match call {
        1 => {
            let body = stream(async |mut sender| {
                sender.send_data("half".into()).await.unwrap();
                sender.abort(io::Error::other("reset"));
            });
            respond(200, &[FRESH], body)
        }
        2 => respond(200, &[FRESH, ("content-length", "8")], ticks(1, CALL)),
        _ => respond(200, &[FRESH], "whole"),
    });
    let response = site.open(request("GET", "/", &[])).await.unwrap();
    assert_eq!(response.collect().await.unwrap_err().to_string(), "reset");
    assert_eq!([site.body_of("/").await, site.body_of("/").await], ["tick", "whole"]);
}

#[tokio::test(start_paused = true)]
async fn trailers_reach_the_client_as_grpc_needs() {
    let site = Site::new(|_, _| {
        let body = stream(async |mut sender| {
            sender.send_data("message".into()).await.unwrap();
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            sender.send_trailers(trailers).await.unwrap();
        });
        respond(200, &[FRESH], body)
    });
    for method in ["POST", "GET", "GET"] {
        let body = site.open(request(method, "/", &[])).await.unwrap().collect().await.unwrap();
        assert_eq!(field(body.trailers().unwrap(), "grpc-status"), "0");
        assert_eq!(body.to_bytes(), "message");
    }
}
