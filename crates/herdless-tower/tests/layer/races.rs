//! Random clients against a service that changes its mind with every call.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::body::Body;
use fastrand::Rng;
use herdless_tower::CacheLayer;
use http::Request;
use tokio::time::{sleep, timeout};

use crate::support::*;

/// Whatever must stay with its client names that client in a `secret` header.
fn fickle(request: &Request<Body>, mut rng: Rng) -> Outcome {
    let asked = |name| field(request.headers(), name);
    let (user, stored_tag) = (asked("user"), asked("if-none-match"));
    let status = match rng.u8(..10) {
        0 => return Err("down"),
        1 => 503,
        2..7 if !stored_tag.is_empty() => 304,
        _ => 200,
    };
    let choices = [
        "private, max-age=9",
        "no-store",
        "no-cache",
        "max-age=1",
        "max-age=1, stale-while-revalidate=3",
        "max-age=1, stale-if-error=3",
        "public, max-age=1, stale-while-revalidate=1, stale-if-error=3",
    ];
    let says_nothing = status == 503 || (status == 304 && rng.bool());
    // Each ETag holds its response's directives, which a 304 may narrow but never widens here.
    let directives = match status {
        304 if says_nothing => stored_tag,
        304 => rng.choice(&choices[..6]).unwrap(),
        _ => rng.choice(&choices).unwrap(),
    };
    let (sets_cookie, has_credentials) = (rng.u8(..5) == 0, !asked("cookie").is_empty());
    let is_secret = status == 503
        || directives.contains("private")
        || directives.contains("no-store")
        || ((sets_cookie || has_credentials) && !directives.contains("public"));

    let (tag, mut fields) = (format!("\"{directives}\""), Vec::new());
    fields.extend((!says_nothing).then_some(("cache-control", directives)));
    fields.extend(sets_cookie.then_some(("set-cookie", user)));
    fields.extend(is_secret.then_some(("secret", user)));
    if status != 200 {
        return respond(status, &fields, "");
    }
    let varies = rng.u8(..4) > 0;
    fields.extend(varies.then_some(("vary", "language")));
    fields.push(("etag", &tag));
    respond(200, &fields, if varies { asked("language") } else { "any" }.to_owned())
}

/// Returns how the cache answered, if it did.
async fn visit(site: Site, user: String, mut rng: Rng) -> Option<String> {
    sleep(Duration::from_millis(rng.u64(..40) * 500 + rng.u64(..150))).await;
    if rng.u8(..100) == 0 {
        site.layer.purge_url("http://example.com/").unwrap();
    }
    let language = rng.choice(["en", "en", "fr"]).unwrap();
    let mut fields = vec![("user", &*user), ("language", language)];
    for (one_in, field) in [
        (3, ("cookie", &*user)),
        (30, ("cache-control", "no-cache")),
        (30, ("cache-control", "min-fresh=1")),
        (20, ("range", "bytes=0-")),
        (50, ("takes", "7")),
    ] {
        fields.extend((rng.u8(..one_in) == 0).then_some(field));
    }
    let patience = if rng.u8(..10) == 0 { CALL / 2 } else { CALL * 1000 };
    let got = timeout(patience, site.try_send(request("GET", "/", &fields))).await.ok()?.ok()?;
    for name in ["secret", "set-cookie"] {
        assert!(got.headers.get_all(name).iter().all(|value| *value == user), "{user}: {got:?}");
    }
    match got.status {
        503 => assert_eq!(got.header("secret"), user),
        _ => assert!([language, "any"].contains(&&*got.body), "{language}: {got:?}"),
    }
    Some(got.header("cache-status").to_owned())
}

#[tokio::test(start_paused = true)]
async fn nothing_private_reaches_another_client_in_any_order_of_events() {
    let mut seen = BTreeSet::new();
    for seed in 0..12 {
        let cache = match seed % 3 {
            0 => builder(),
            1 => builder().max_concurrent_loads(2),
            _ => builder().stale_while_revalidate(CALL * 20).stale_if_error(CALL * 50),
        };
        let site = Site::behind(CacheLayer::with_cache(cache.build().unwrap()), move |to, call| {
            fickle(to, Rng::with_seed(seed << 32 | call as u64))
        });
        let mut rng = Rng::with_seed(seed);
        let start = |user| tokio::spawn(visit(site.clone(), format!("{seed}.{user}"), rng.fork()));
        for task in (0..400).map(start).collect::<Vec<_>>() {
            seen.extend(task.await.unwrap());
        }
    }
    for way in ["hit", "hit; ttl=0", "collapsed", "vary-miss; collapsed", "=304", "=503"] {
        assert!(seen.iter().any(|status| status.ends_with(way)), "no {way} in {seen:?}");
    }
}
