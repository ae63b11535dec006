use herdless_tower::CacheLayer;

use crate::support::*;

fn translator(directives: &'static str, good_calls: usize) -> Site {
    Site::new(move |request, call| {
        let lines = request.headers().get_all("language").iter().collect::<Vec<_>>();
        let directives = if call > good_calls { "no-store" } else { directives };
        let fields = [("cache-control", directives), ("vary", "Language")];
        respond(if call > good_calls { 503 } else { 200 }, &fields, format!("{lines:?}"))
    })
}

#[tokio::test(start_paused = true)]
async fn each_variant_makes_one_call() {
    let site = translator("max-age=60", usize::MAX);
    for round in 1..=3 {
        let (en, fr, none) = tokio::join!(
            site.crowd(20, &[("language", "en")]),
            site.crowd(20, &[("language", "fr")]),
            site.crowd(20, &[]),
        );
        for (replies, body) in [(en, r#"["en"]"#), (fr, r#"["fr"]"#), (none, "[]")] {
            assert!(replies.iter().all(|got| got.body == body));
        }
        assert_eq!(site.calls(), 3 * round);
        pass(61).await;
    }
}

#[tokio::test(start_paused = true)]
async fn every_line_of_a_header_counts_and_so_does_an_empty_one() {
    let site = translator("max-age=60", usize::MAX);
    let (en, fr) = (("language", "en"), ("language", "fr"));
    for _miss_then_hit in 0..2 {
        assert_eq!(site.get(&[en]).await.body, r#"["en"]"#);
        assert_eq!(site.get(&[en, fr]).await.body, r#"["en", "fr"]"#);
        assert_eq!(site.get(&[("language", "")]).await.body, r#"[""]"#);
        assert_eq!(site.get(&[]).await.body, "[]");
    }
    assert_eq!(site.calls(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_variant_may_vary_by_more_than_the_first() {
    let site = Site::new(|request, _| match field(request.headers(), "role") {
        "guest" => respond(200, &[FRESH, ("vary", "role")], "guest"),
        _ => respond(
            200,
            &[FRESH, ("vary", "role, user")],
            field(request.headers(), "user").to_owned(),
        ),
    });
    site.get(&[("role", "guest")]).await;
    for _miss_then_hit in 0..2 {
        for (user, got) in site.crowd(5, &[("role", "member")]).await.iter().enumerate() {
            assert_eq!(got.body, user.to_string());
        }
    }
    assert_eq!(site.calls(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_request_for_another_variant_confirms_nothing() {
    let layer = CacheLayer::with_cache(builder().max_concurrent_loads(1).build().unwrap());
    let site = Site::behind(layer, |_, call| {
        respond(200, &[FRESH, ("vary", "language")], call.to_string())
    });
    site.get(&[("language", "en")]).await;
    pass(10).await;
    // French leads the URL's load, which has to queue, and English waits for that.
    let (_, _, english) = tokio::join!(
        biased;
        site.body_of("/other"),
        site.get(&[("language", "fr"), ("cache-control", "no-cache")]),
        site.get(&[("language", "en"), ("cache-control", "max-age=5")]),
    );
    assert_ne!(english.body, "1");
}

#[tokio::test(start_paused = true)]
async fn each_variant_keeps_its_own_stale_window() {
    let site = translator("stale-if-error=30, max-age=5", 2);
    for (seconds, status) in [(0, 200), (10, 200), (10, 200), (20, 503)] {
        pass(seconds).await;
        // French is stored first, and English is then the first to find it expired.
        for language in if seconds == 0 { ["fr", "en"] } else { ["en", "fr"] } {
            let got = site.get(&[("language", language)]).await;
            assert_eq!((got.status, got.body), (status, format!("[{language:?}]")));
        }
    }
}
