use herdless_tower::CacheLayer;
use http::HeaderValue;

use crate::support::*;

/// Answers with the name of its user.
fn greeter(layer: CacheLayer, status: u16, fields: Fields<'static>) -> Site {
    Site::behind(layer, move |request, _| {
        respond(status, fields, field(request.headers(), "user").to_owned())
    })
}

async fn assert_each_gets_its_own(site: &Site, asked: Fields<'_>, case: impl std::fmt::Debug) {
    for _wave in 0..2 {
        for (user, got) in site.crowd(10, asked).await.iter().enumerate() {
            assert_eq!(got.body, user.to_string(), "{case:?}");
        }
    }
    assert_eq!(site.get(&[("user", "guest")]).await.body, "guest", "{case:?}");
}

#[tokio::test(start_paused = true)]
async fn a_response_that_does_not_allow_sharing_reaches_nobody_else() {
    let cases: &[Fields<'static>] = &[
        &[("cache-control", "max-age=60, private")],
        &[("cache-control", "public, s-maxage=60, PRIVATE")],
        &[("cache-control", "max-age=60, private=\"a, b\"")],
        &[("cache-control", "max-age=60, public; private")],
        &[("cache-control", "max-age=60, note=\"open, private")],
        &[("cache-control", "max-age=60, a=\"\\\"\", private, b=\"\\\"\"")],
        &[("cache-control", "max-age=60, note=é, private")],
        &[FRESH, ("cache-control", "No-Store")],
        &[FRESH, ("cache-control", "no-cache"), ("etag", "\"a\"")],
        &[("cache-control", "max-age=0"), ("etag", "\"a\"")],
        &[("pragma", "no-cache")],
        &[("expires", "0")],
        &[FRESH, ("set-cookie", "session=1")],
        &[("cache-control", "max-age=60, immutable"), ("set-cookie", "session=1")],
        &[FRESH, ("vary", "accept"), ("vary", "*")],
    ];
    for &fields in cases {
        let lenient = builder().stale_if_error(CALL * 1000).build().unwrap();
        for layer in [layer(), CacheLayer::with_cache(lenient).default_ttl(CALL * 1000)] {
            assert_each_gets_its_own(&greeter(layer, 200, fields), &[], fields).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_shared_unasked_unless_there_is_a_default_ttl() {
    let old = &[("last-modified", "Wed, 01 Jan 2020 00:00:00 GMT")];
    for status in [200, 404, 500] {
        assert_each_gets_its_own(&greeter(layer(), status, old), &[], status).await;
    }
    assert_each_gets_its_own(&greeter(layer().default_ttl(CALL * 100), 403, &[]), &[], 403).await;

    let site = greeter(layer().default_ttl(CALL * 100), 200, &[]);
    site.crowd(10, &[]).await;
    assert_eq!(site.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_response_to_credentials_is_shared_only_if_it_says_so() {
    for name in ["authorization", "cookie", "proxy-authorization", "x-api-key", "x-token"] {
        let layer = || layer().credential_header("x-token".parse().unwrap());
        let site = greeter(layer(), 200, &[("cache-control", "max-age=60, must-revalidate")]);
        assert_each_gets_its_own(&site, &[(name, "secret")], name).await;
        // The guest's page is stored now. A user neither gets it nor displaces it.
        assert_eq!(site.get(&[(name, "secret"), ("user", "ann")]).await.body, "ann");
        assert_eq!(site.get(&[]).await.body, "guest");

        for open in [&[("cache-control", "public, max-age=60")], &[("cache-control", "s-maxage=9")]]
        {
            let site = greeter(layer(), 200, open);
            site.crowd(10, &[(name, "secret")]).await;
            assert_eq!(site.calls(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_public_response_is_shared_without_its_cookie() {
    let site = Site::counting(&[("cache-control", "public, max-age=60"), ("set-cookie", "id=1")]);
    let replies = site.crowd(10, &[]).await;
    assert_eq!(replies[0].header("set-cookie"), "id=1");
    for got in replies[1..].iter().chain([&site.get(&[]).await]) {
        assert_eq!((&*got.body, got.header("set-cookie")), ("1", ""));
    }
}

#[tokio::test(start_paused = true)]
async fn a_304_that_sets_a_cookie_is_for_its_own_client() {
    let site = Site::new(|request, call| match request.headers().contains_key("if-none-match") {
        true => respond(304, &[("set-cookie", field(request.headers(), "user"))], ""),
        false if call == 1 => respond(200, &[FRESH, ("etag", "\"a\"")], "page"),
        false => respond(200, &[("set-cookie", field(request.headers(), "user"))], "page"),
    });
    site.get(&[]).await;
    pass(61).await;
    for (user, got) in site.crowd(10, &[]).await.iter().enumerate() {
        assert_eq!((got.header("set-cookie"), &*got.body), (&*user.to_string(), "page"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_private_refresh_in_the_background_reaches_nobody() {
    let site = Site::new(|request, call| match call {
        1 => respond(200, &[("cache-control", "max-age=1, stale-while-revalidate=60")], "old"),
        _ => respond(
            200,
            &[("cache-control", "private")],
            field(request.headers(), "user").to_owned(),
        ),
    });
    site.get(&[]).await;
    pass(2).await;
    assert_eq!(site.get(&[("user", "ann")]).await.body, "old");
    pass(1).await;
    assert_eq!(site.get(&[("user", "bob")]).await.body, "bob");
}

#[tokio::test(start_paused = true)]
async fn one_client_s_error_is_not_another_s() {
    let site = Site::new(|request, call| match field(request.headers(), "user") {
        "ann" => respond(500, &[], "ann's stack trace"),
        _ => respond(200, &[FRESH, ("etag", "\"a\"")], call.to_string()),
    });
    for _cold_then_expired in 0..2 {
        for _ in 0..5 {
            assert_eq!(site.get(&[("user", "ann")]).await.status, 500);
        }
        let (ann, others) = tokio::join!(site.get(&[("user", "ann")]), site.crowd(5, &[]));
        assert!(ann.status == 500 && others.iter().all(|got| got.status == 200), "{others:?}");
        pass(61).await;
    }
}

#[tokio::test(start_paused = true)]
async fn hosts_schemes_and_queries_are_kept_apart() {
    let site = Site::counting(&[FRESH]);
    let requests: &[(&str, Fields<'_>)] = &[
        ("/a/b", &[("host", "one")]),
        ("/a/b", &[("host", "two")]),
        ("/b", &[("host", "one/a")]),
        ("/a/b?c", &[("host", "one")]),
        ("http://one/a/b", &[("host", "one")]),
        ("https://one/a/b", &[("host", "one")]),
        ("/a/b", &[("host", "one"), ("x-forwarded-host", "two")]),
        ("/a/b", &[("host", "one"), ("x-forwarded-proto", "two")]),
        ("/a/b", &[("host", "one"), ("forwarded", "for=a;Host=two")]),
    ];
    for _miss_then_hit in 0..2 {
        for (call, (url, fields)) in (1..).zip(requests) {
            assert_eq!(site.send(request("GET", url, fields)).await.body, call.to_string());
        }
    }
    let fields = [("host", "one"), ("forwarded", "for=another-client")];
    assert_eq!(site.send(request("GET", "/a/b", &fields)).await.body, "1");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_its_key_cannot_describe_is_passed_on() {
    let site = Site::counting(&[FRESH]);
    let mut odd_host = request("GET", "/", &[]);
    odd_host.headers_mut().insert("host", HeaderValue::from_bytes(b"\xff").unwrap());
    for odd in [
        request("GET", "http://example.com/", &[("host", "other")]),
        request("GET", "/", &[("host", "example.com"), ("host", "other")]),
        request("GET", "/", &[]).map(|_| "a query".into()),
        request("GET", "/", &[("upgrade", "websocket")]),
        request("GET", "/", &[("if-match", "\"a\"")]),
        odd_host,
    ] {
        assert_eq!(site.send(odd).await.header("cache-status"), "herdless; fwd=bypass");
    }
    assert!(site.layer.cache().is_empty());
}
