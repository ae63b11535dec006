use std::time::Duration;

use herdless_tower::CacheLayer;
use tokio::time::Instant;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_age_that_a_response_came_with_counts() {
    let site = Site::counting(&[FRESH, ("age", "30")]);
    site.get(&[]).await;
    pass(29).await;
    assert_eq!(site.get(&[]).await.header("age"), "59");
    pass(2).await;
    assert_eq!(site.get(&[]).await.body, "2");
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_within_stale_while_revalidate() {
    for fields in [
        &[("cache-control", "max-age=5, stale-while-revalidate=30")],
        &[("cache-control", "s-maxage=5, stale-while-revalidate=30")],
    ] {
        let site = Site::counting(fields);
        site.get(&[]).await;
        pass(7).await;
        let began = Instant::now();
        for got in site.crowd(50, &[]).await {
            assert_eq!((&*got.body, got.header("cache-status")), ("1", "herdless; hit; ttl=-2"));
        }
        assert!(began.elapsed() < CALL);
        pass(1).await;
        assert_eq!((&*site.body_of("/").await, site.calls()), ("2", 2));
        pass(36).await;
        assert_eq!(site.body_of("/").await, "3");
    }
}

#[tokio::test(start_paused = true)]
async fn a_window_that_has_partly_passed_upstream_is_shorter() {
    let site =
        Site::counting(&[("cache-control", "max-age=5, stale-while-revalidate=30"), ("age", "25")]);
    site.get(&[]).await;
    pass(9).await;
    assert_eq!(site.body_of("/").await, "1");
    pass(12).await;
    assert!(site.crowd(5, &[]).await.iter().all(|got| got.body == "3"));
}

#[tokio::test(start_paused = true)]
async fn the_old_response_stands_in_for_errors_within_stale_if_error() {
    for status in [None, Some(500), Some(503)] {
        let site = Site::new(move |_, call| match call {
            1 => respond(200, &[("cache-control", "max-age=5, stale-if-error=30")], "old"),
            _ => respond(status.ok_or("down")?, &[], "sorry"),
        });
        site.get(&[]).await;
        pass(10).await;
        let replies = site.crowd(50, &[]).await;
        assert!(replies.iter().all(|got| got.body == "old"));
        let answer = status.map(|status| format!("; fwd-status={status}")).unwrap_or_default();
        assert_eq!(replies[0].header("cache-status"), format!("herdless; fwd=stale{answer}"));
        assert_eq!(site.calls(), 2);
        pass(30).await;
        let late = site.open(request("GET", "/", &[])).await;
        assert_eq!(late.map(|got| got.status().as_u16()), status.ok_or("down"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_cache_s_windows_apply_unless_the_response_forbids_them() {
    for (directives, status) in [
        ("max-age=5", 200),
        ("max-age=5, stale-if-error=1", 503),
        ("max-age=5, must-revalidate, stale-if-error=60", 503),
        ("max-age=5, proxy-revalidate", 503),
        ("s-maxage=5", 503),
        ("no-cache", 503),
    ] {
        let cache = builder().stale_if_error(Duration::from_secs(60)).build().unwrap();
        let site = Site::behind(CacheLayer::with_cache(cache), move |_, call| match call {
            1 => respond(200, &[("cache-control", directives), ("etag", "\"a\"")], "old"),
            _ => respond(503, &[], ""),
        });
        site.get(&[]).await;
        pass(10).await;
        assert_eq!(site.get(&[]).await.status, status, "{directives}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_may_ask_for_a_newer_response() {
    for (name, value, body) in [
        ("cache-control", "no-cache", "2"),
        ("cache-control", "no-store", "2"),
        ("pragma", "no-cache", "2"),
        ("cache-control", "max-age=0", "2"),
        ("cache-control", "max-age=25", "2"),
        ("cache-control", "max-age=35", "1"),
        ("cache-control", "min-fresh=35", "2"),
        ("cache-control", "min-fresh=25", "1"),
    ] {
        for (obeys, body) in [(true, body), (false, "1")] {
            let site = Site::behind(layer().let_clients_reload(obeys), |_, call| {
                respond(200, &[FRESH, ("age", "20")], call.to_string())
            });
            site.get(&[]).await;
            pass(10).await;
            assert_eq!(site.get(&[(name, value)]).await.body, body, "{value}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn requests_for_a_newer_response_share_their_call() {
    let site = Site::counting(&[FRESH]);
    site.get(&[]).await;
    pass(10).await;
    assert!(
        site.crowd(50, &[("cache-control", "max-age=5")]).await.iter().all(|got| got.body == "2")
    );
    // Each wants a call that began after it came. Two begin at once, and the rest share the next.
    site.crowd(50, &[("cache-control", "no-cache")]).await;
    assert_eq!(site.calls(), 2 + 3);
}

#[tokio::test(start_paused = true)]
async fn only_if_cached_never_calls_the_service() {
    let (site, only) = (Site::counting(&[FRESH]), &[("cache-control", "only-if-cached")]);
    assert_eq!(site.get(only).await.status, 504);
    site.get(&[]).await;
    assert_eq!(site.get(only).await.body, "1");
    pass(61).await;
    assert_eq!((site.get(only).await.status, site.calls()), (504, 1));
}
