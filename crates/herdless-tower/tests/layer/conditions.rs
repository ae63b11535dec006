use crate::support::*;

const MODIFIED: &str = "Wed, 01 Jan 2020 00:00:00 GMT";

fn validating(directives: &'static str) -> Site {
    Site::new(move |request, call| match field(request.headers(), "if-none-match") {
        "\"a\"" => respond(304, &[("call", &call.to_string()), ("content-length", "0")], ""),
        _ => {
            let fields = [
                ("cache-control", directives),
                ("etag", "\"a\""),
                ("last-modified", MODIFIED),
                ("link", "</one>"),
                ("link", "</two>"),
                ("call", "first"),
            ];
            respond(200, &fields, "0123456789")
        }
    })
}

#[tokio::test(start_paused = true)]
async fn an_expired_response_is_confirmed_by_one_304() {
    let site = validating("max-age=60");
    site.get(&[]).await;
    pass(600).await;
    let replies = site.crowd(50, &[]).await;
    assert_eq!(replies[0].header("cache-status"), "herdless; fwd=stale; fwd-status=304");
    for got in replies.iter().chain([&site.get(&[]).await]) {
        assert_eq!((got.status, &*got.body, got.header("call")), (200, "0123456789", "2"));
        assert_eq!(got.header("content-length"), "10");
        assert_eq!(got.headers.get_all("link").iter().count(), 2);
    }
    assert_eq!((site.calls(), field(&site.last_request(), "if-modified-since")), (2, MODIFIED));
}

#[tokio::test(start_paused = true)]
async fn a_no_cache_response_is_confirmed_for_each_request() {
    let site = validating("no-cache");
    site.get(&[]).await;
    for call in ["2", "3"] {
        let got = site.get(&[]).await;
        assert_eq!((&*got.body, got.header("call")), ("0123456789", call));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_s_conditions_are_answered_on_a_miss_and_on_a_hit() {
    let cases: &[(Fields<'_>, u16)] = &[
        (&[("if-none-match", "\"a\"")], 304),
        (&[("if-none-match", "\"b,\", W/\"a\"")], 304),
        (&[("if-none-match", "*")], 304),
        (&[("if-none-match", "\"b\""), ("if-modified-since", MODIFIED)], 200),
        (&[("if-modified-since", MODIFIED)], 304),
        (&[("if-modified-since", "Tue, 31 Dec 2019 23:59:59 GMT")], 200),
        (&[("if-modified-since", "yesterday")], 200),
    ];
    for &(fields, status) in cases {
        let site = validating("max-age=60");
        for got in [site.get(fields).await, site.get(fields).await] {
            assert_eq!((got.status, got.body.is_empty()), (status, status == 304), "{fields:?}");
            assert_eq!(got.header("etag"), "\"a\"");
        }
        assert_eq!((&*site.body_of("/").await, site.calls()), ("0123456789", 1));
    }
}

#[tokio::test(start_paused = true)]
async fn ranges_and_heads_come_from_a_stored_response() {
    let site = validating("max-age=60");
    site.get(&[("range", "bytes=2-4")]).await;
    assert_eq!(field(&site.last_request(), "range"), "bytes=2-4");
    site.send(request("HEAD", "/", &[])).await;
    assert!(site.layer.cache().is_empty());

    site.get(&[]).await;
    let cases: &[(Fields<'_>, &str, &str)] = &[
        (&[("range", "bytes=2-4")], "234", "bytes 2-4/10"),
        (&[("range", "bytes=-2"), ("if-range", "\"a\"")], "89", "bytes 8-9/10"),
        (&[("range", "bytes=8-99")], "89", "bytes 8-9/10"),
        (&[("range", "bytes=2-4"), ("if-range", "\"b\"")], "0123456789", ""),
        (&[("range", "bytes=0-1, 4-5")], "0123456789", ""),
        (&[("range", "bytes=10-")], "0123456789", ""),
    ];
    for &(fields, body, range) in cases {
        let got = site.get(fields).await;
        assert_eq!((&*got.body, got.header("content-range")), (body, range));
        assert_eq!(got.status, if range.is_empty() { 200 } else { 206 });
    }
    let head = site.send(request("HEAD", "/", &[])).await;
    assert_eq!((&*head.body, head.header("content-length"), site.calls()), ("", "10", 3));
}
