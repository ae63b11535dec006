//! The layer in axum, with the default clock, real threads and real connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::middleware::map_request;
use axum::routing::get;
use herdless_tower::{CacheLayer, cache_builder};
use http::{HeaderMap, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpSocket;
use tokio::sync::watch;
use tower_service::Service;

use crate::support::*;

/// Two sockets each stay within the usual limit of 1,024 open files.
const CLIENTS: usize = 200;

/// No call of the handler ends before every request has arrived. Returns the bodies and the calls.
async fn stampede(directives: &'static str) -> (Vec<String>, usize) {
    let (arrivals, calls) = (watch::Sender::new(0), Arc::new(AtomicUsize::new(0)));
    let (arrived, counter) = (arrivals.subscribe(), calls.clone());
    let handler = move |headers: HeaderMap| {
        let mut arrived = arrived.clone();
        counter.fetch_add(1, Ordering::Relaxed);
        async move {
            arrived.wait_for(|&count| count == CLIENTS).await.unwrap();
            ([("cache-control", directives)], field(&headers, "user").to_owned())
        }
    };
    // A busy machine must not make the first call look hung.
    let cache = cache_builder(1 << 20).lease(Duration::from_secs(60)).build().unwrap();
    let app = Router::new().route("/", get(handler)).layer(CacheLayer::with_cache(cache)).layer(
        map_request(move |request: Request| {
            arrivals.send_modify(|count| *count += 1);
            async { request }
        }),
    );
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}/", socket.local_addr().unwrap());
    tokio::spawn(axum::serve(socket.listen(1024).unwrap(), app).into_future());

    let client = Client::builder(TokioExecutor::new()).build_http();
    let start = |user: usize| {
        let request = Request::get(&url).header("user", user).body(Body::empty()).unwrap();
        tokio::spawn(client.request(request))
    };
    let mut bodies = Vec::new();
    for task in (0..CLIENTS).map(start).collect::<Vec<_>>() {
        let body = to_bytes(Body::new(task.await.unwrap().unwrap().into_body()), 100).await;
        bodies.push(String::from_utf8(body.unwrap().into()).unwrap());
    }
    (bodies, calls.load(Ordering::Relaxed))
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_share_one_call() {
    let (bodies, calls) = stampede("max-age=600").await;
    assert!(bodies.iter().all(|body| *body == bodies[0] && !body.is_empty()));
    assert_eq!(calls, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_each_get_their_own_private_response() {
    let own = (0..CLIENTS).map(|user| user.to_string()).collect();
    assert_eq!(stampede("private, max-age=600").await, (own, CLIENTS));
}

#[tokio::test]
async fn a_uri_that_middleware_has_rewritten_is_part_of_the_key() {
    let mut app = Router::new()
        .route("/", get(async |uri: Uri| ([FRESH], uri.to_string())))
        .layer(CacheLayer::new(1 << 20))
        .layer(map_request(async |mut request: Request| {
            *request.uri_mut() = field(request.headers(), "tenant").parse().unwrap();
            request
        }));
    for tenant in ["/?ann", "/?bob"] {
        let got = app.call(request("GET", "/", &[("tenant", tenant)])).await.unwrap();
        assert_eq!(to_bytes(got.into_body(), 100).await.unwrap(), tenant);
    }
}

#[tokio::test]
async fn a_304_does_not_claim_a_length_of_zero() {
    let page = get(async || ([FRESH, ("etag", "\"a\"")], "page"));
    let mut app = Router::new().route("/", page).layer(CacheLayer::new(1 << 20));
    let got = app.call(request("GET", "/", &[("if-none-match", "\"a\"")])).await.unwrap();
    assert_eq!((got.status().as_u16(), field(got.headers(), "content-length")), (304, ""));
}

#[tokio::test]
async fn the_line_in_the_project_s_readme_caches() {
    let router = Router::new().route("/", get(async || ([FRESH], "page")));
    let app = router.layer(herdless_tower::CacheLayer::new(256 << 20)); // holds 256 MiB

    let readme = include_str!("../../../../README.md");
    let line = readme.lines().find(|line| line.contains("CacheLayer")).unwrap();
    assert!(include_str!("servers.rs").lines().any(|own| own.trim() == line), "{line}");
    for is_hit in [false, true] {
        let got = app.clone().call(request("GET", "/", &[])).await.unwrap();
        assert_eq!(field(got.headers(), "cache-status") == "herdless; hit", is_hit);
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn a_nested_router_is_keyed_by_the_whole_path() {
    use axum::extract::Path;

    let profile = get(async |Path(user): Path<String>| ([FRESH], user));
    let inner = Router::new().route("/profile", profile).layer(CacheLayer::new(1 << 20));
    let mut app = Router::new().nest("/users/{user}", inner);
    for (user, is_hit) in [("ann", false), ("bob", false), ("ann", true)] {
        let got = app.call(request("GET", &format!("/users/{user}/profile"), &[])).await.unwrap();
        assert_eq!(field(got.headers(), "cache-status") == "herdless; hit", is_hit);
        assert_eq!(to_bytes(got.into_body(), 100).await.unwrap(), user);
    }
}
