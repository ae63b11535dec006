use herdless::Restore;

use crate::support::*;

fn site() -> Site {
    Site::new(|request, _| {
        let user = field(request.headers(), "user");
        let directives = if user == "secret-user" { "private" } else { "max-age=600" };
        let fields = [
            ("cache-control", directives),
            ("vary", "user"),
            ("cache-tag", user),
            ("title", "Café"),
        ];
        respond(404, &fields, user.to_owned())
    })
}

#[tokio::test(start_paused = true)]
async fn responses_come_back_with_their_age_variants_and_tags() {
    let (before, after, mut snapshot) = (site(), site(), Vec::new());
    before.crowd(3, &[]).await;
    before.get(&[("user", "secret-user")]).await;
    pass(100).await;
    assert_eq!(before.layer.cache().save(&mut snapshot).unwrap(), 3);
    assert_eq!(after.layer.cache().restore(&snapshot[..], Restore::AsSaved).unwrap(), 3);

    for (user, got) in after.crowd(3, &[]).await.iter().enumerate() {
        assert_eq!((got.status, &got.body), (404, &user.to_string()));
        assert_eq!(got.headers["title"].as_bytes(), "Café".as_bytes());
        assert!(got.header("age").parse::<u32>().unwrap() >= 100);
    }
    assert_eq!(after.calls(), 0);
    after.layer.purge_tag("2");
    after.crowd(3, &[]).await;
    assert_eq!(after.calls(), 1);
    after.layer.purge_url("http://example.com/").unwrap();
    assert!(after.layer.cache().is_empty());
}
