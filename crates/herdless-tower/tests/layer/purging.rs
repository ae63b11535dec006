use herdless_tower::CacheLayer;
use tokio::time::{sleep, timeout};

use crate::support::*;

/// Answers an unsafe request with the status and the location that it asks for.
fn shop() -> Site {
    Site::new(|request, call| {
        let asked = |name| field(request.headers(), name);
        match asked("status").parse() {
            Ok(status) => respond(status, &[("location", asked("location"))], ""),
            _ => {
                let fields = [FRESH, ("vary", "user"), ("cache-tag", asked("tags"))];
                respond(200, &fields, call.to_string())
            }
        }
    })
}

#[tokio::test(start_paused = true)]
async fn an_unsafe_request_removes_every_variant_unless_it_is_refused() {
    for (method, status, calls) in
        [("POST", "200", 7), ("DELETE", "303", 7), ("POST", "403", 4), ("OPTIONS", "200", 4)]
    {
        let site = shop();
        site.crowd(3, &[]).await;
        site.send(request(method, "/", &[("status", status), ("cookie", "a")])).await;
        site.crowd(3, &[]).await;
        assert_eq!(site.calls(), calls, "{method} {status}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_write_still_invalidates() {
    let site = shop();
    site.get(&[]).await;
    timeout(CALL / 2, site.send(request("PUT", "/", &[]))).await.unwrap_err();
    assert_eq!(site.body_of("/").await, "3");
}

#[tokio::test(start_paused = true)]
async fn a_location_is_removed_only_on_the_same_host() {
    for (host, location, body) in [
        ("example.com", "/items/7", "3"),
        ("example.com", "../items/7#top", "3"),
        ("example.com", "https://EXAMPLE.com:443/items/7", "3"),
        ("example.com", "/items/8", "1"),
        ("example.com", "http://[", "1"),
        ("other.com", "http://example.com/items/7", "1"),
    ] {
        let site = shop();
        site.body_of("/items/7").await;
        let fields = [("host", host), ("status", "201"), ("location", location)];
        site.send(request("POST", "/orders/new", &fields)).await;
        assert_eq!(site.body_of("/items/7").await, body, "{location}");
    }
}

#[tokio::test(start_paused = true)]
async fn purging_by_url_and_by_tag() {
    let site = shop();
    let bodies = async || {
        let tagged = site.send(request("GET", "/a?b", &[("tags", "red, green")])).await;
        [tagged.body, site.body_of("/").await]
    };
    assert_eq!(bodies().await, ["1", "2"]);
    site.layer.purge_tag("green");
    assert_eq!(bodies().await, ["3", "2"]);
    site.layer.purge_url("https://Example.com/a?b").unwrap();
    assert_eq!(bodies().await, ["4", "2"]);
    site.layer.purge_url("http://example.com").unwrap();
    assert_eq!(bodies().await, ["4", "5"]);
    for partial in ["/a?b", "example.com", "example.com/a", ""] {
        assert!(site.layer.purge_url(partial).unwrap_err().to_string().contains("must be whole"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_purged_response_is_neither_served_stale_nor_offered_for_a_304() {
    let purges: [fn(&CacheLayer); 3] = [
        |layer| layer.purge_url("http://example.com/").unwrap(),
        |layer| layer.purge_tag("red"),
        |layer| layer.cache().invalidate_all(),
    ];
    for (purge, seconds) in purges.into_iter().flat_map(|purge| [(purge, 10), (purge, 100)]) {
        let directives = ("cache-control", "max-age=5, stale-while-revalidate=30");
        let site = Site::new(move |_, call| {
            respond(200, &[directives, ("etag", "\"a\""), ("cache-tag", "red")], call.to_string())
        });
        site.get(&[]).await;
        pass(seconds).await;
        purge(&site.layer);
        assert_eq!(site.body_of("/").await, "2");
        assert_eq!(field(&site.last_request(), "if-none-match"), "");
    }
}

#[tokio::test(start_paused = true)]
async fn no_host_or_location_is_too_odd() {
    let (site, mut rng) = (shop(), fastrand::Rng::with_seed(1));
    let pieces = ["/", "//", "..", ".", ":", "?", "#", "@", "[", "]", "%", "a", "http:", " "];
    for _ in 0..500 {
        let [host, location] =
            [(); 2].map(|()| (0..rng.u8(..5)).flat_map(|_| rng.choice(pieces)).collect::<String>());
        let url = rng.choice(["/", "*", "//", "/a/../..?", "example.com:80"]).unwrap();
        let fields = [("host", &*host), ("location", &location), ("status", "201")];
        assert_eq!(site.send(request("POST", url, &fields)).await.status, 201);
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_was_being_made_during_a_purge_is_not_stored() {
    let site = shop();
    let (before, after) = tokio::join!(site.body_of("/"), async {
        sleep(CALL / 2).await;
        site.layer.purge_url("http://example.com/").unwrap();
        site.body_of("/").await
    });
    assert_eq!([before, after, site.body_of("/").await], ["1", "2", "2"]);
}
