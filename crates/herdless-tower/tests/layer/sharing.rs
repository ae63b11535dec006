use herdless_tower::{CacheLayer, cache_builder};
use tokio::time::{Instant, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn five_hundred_requests_make_one_call() {
    let site = Site::counting(&[FRESH]);
    let replies = site.crowd(500, &[]).await;
    assert!(replies.iter().all(|got| got.body == "1"));
    assert_eq!(replies[0].header("cache-status"), "herdless; fwd=uri-miss; fwd-status=200");
    assert_eq!(replies[499].header("cache-status"), "herdless; fwd=uri-miss; collapsed");
    assert_eq!(site.get(&[]).await.header("cache-status"), "herdless; hit");
    assert_eq!(site.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn five_hundred_private_responses_are_made_together() {
    let site = Site::counting(&[("cache-control", "private")]);
    let began = Instant::now();
    site.crowd(500, &[]).await;
    assert_eq!((site.calls(), site.most_running()), (500, 499));
    assert!(began.elapsed() < 3 * CALL);

    // Now that the URL is known to be private, nobody waits for a first response.
    site.crowd(500, &[]).await;
    assert_eq!((site.calls(), site.most_running()), (1000, 500));
}

#[tokio::test(start_paused = true)]
async fn a_url_that_turns_public_is_shared_again() {
    let site = Site::new(|_, call| match call {
        1 => respond(500, &[], "sorry"),
        _ => respond(200, &[FRESH], call.to_string()),
    });
    assert_eq!(site.get(&[]).await.status, 500);
    assert_eq!([site.body_of("/").await, site.body_of("/").await], ["2", "2"]);
    pass(61).await;
    assert!(site.crowd(50, &[]).await.iter().all(|got| got.body == "3"));
}

#[tokio::test(start_paused = true)]
async fn the_others_are_served_when_the_first_client_leaves() {
    let site = Site::counting(&[FRESH]);
    let (first, others) = tokio::join!(timeout(CALL / 2, site.get(&[])), site.crowd(50, &[]));
    assert!(first.is_err() && others.iter().all(|got| got.body == "2"));
    assert_eq!(site.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_long_poll_is_not_cut_short() {
    let site = Site::counting(&[]);
    assert_eq!(site.get(&[("takes", "300")]).await.body, "1");
}

#[tokio::test(start_paused = true)]
async fn long_polls_hold_up_no_other_url() {
    let (site, mut polls) = (Site::counting(&[]), Vec::new());
    site.get(&[]).await;
    for user in 0..40 {
        let (site, poll) = (site.clone(), request("GET", &format!("/{user}"), &[("takes", "60")]));
        polls.push(tokio::spawn(async move { site.send(poll).await }));
        pass(1).await;
    }
    assert_eq!(timeout(CALL * 2, site.get(&[])).await.unwrap().body, "42");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_has_waited_in_vain_calls_the_service() {
    let site = Site::counting(&[]);
    assert!(site.crowd(20, &[("takes", "60")]).await.iter().all(|got| got.status == 200));
}

#[tokio::test(start_paused = true)]
async fn a_slow_request_gets_its_own_response_when_another_overtakes_it() {
    for fields in [&[FRESH, ("vary", "user")][..], &[("cache-control", "private")]] {
        let site = Site::new(move |request, _| {
            respond(200, fields, field(request.headers(), "user").to_owned())
        });
        let slow = site.get(&[("takes", "20"), ("user", "ann")]);
        let (slow, quick) = tokio::join!(slow, site.get(&[("user", "bob")]));
        assert_eq!([slow.body, quick.body], ["ann", "bob"]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_load_cap_holds_for_every_kind_of_get() {
    for (asked, answered) in [
        (&[][..], &[("cache-control", "private")][..]),
        (&[], &[("cache-control", "no-cache"), ("etag", "\"a\"")]),
        (&[("cache-control", "no-store")], &[FRESH]),
        (&[("range", "bytes=0-")], &[FRESH]),
    ] {
        let layer = CacheLayer::with_cache(builder().max_concurrent_loads(8).build().unwrap());
        let site = Site::behind(layer, move |_, _| respond(200, answered, "page"));
        assert!(site.crowd(40, asked).await.iter().all(|got| got.body == "page"));
        assert_eq!((site.calls(), site.most_running()), (40, 8), "{asked:?} {answered:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_is_a_503() {
    let cache = builder().max_concurrent_loads(1).max_queued_loads(0).build().unwrap();
    let site = Site::behind(CacheLayer::with_cache(cache), |_, _| respond(200, &[FRESH], ""));
    let (first, second) = tokio::join!(site.get(&[]), site.send(request("GET", "/other", &[])));
    assert_eq!((first.status, second.status, site.calls()), (200, 503, 1));
}

#[tokio::test(start_paused = true)]
async fn too_long_a_wait_for_the_cap_is_a_504() {
    let cache = builder().max_concurrent_loads(1).lease(CALL * 10_000).build().unwrap();
    let site = Site::behind(CacheLayer::with_cache(cache), |_, _| respond(200, &[FRESH], ""));
    let other = site.send(request("GET", "/other", &[]));
    let (first, second) = tokio::join!(site.get(&[("takes", "100")]), other);
    assert_eq!((first.status, second.status, site.calls()), (200, 504, 1));
}

#[tokio::test(start_paused = true)]
async fn the_capacity_is_in_bytes() {
    let layer = CacheLayer::with_cache(cache_builder(1_000_000).build().unwrap());
    let site = Site::behind(layer, |_, _| respond(200, &[FRESH], "x".repeat(100_000)));
    for page in 0..50 {
        site.body_of(&format!("/{page}")).await;
    }
    let cache = site.layer.cache();
    assert!((5..10).contains(&cache.len()) && cache.weight() <= 1_000_000, "{cache:?}");
}
