//! The loading calls, each as a future that judges its own result.

use arbitrary::Arbitrary;
use herdless::LoadOptions;

use super::backend::{Backend, Error, Origin};
use super::executor::Boxed;
use super::{Loading, Span};
use crate::Key;

#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub struct Options {
    timeout: Option<Span>,
    soft_timeout: Option<Span>,
    pub fresh_only: bool,
    reload: u8,
}

impl Options {
    pub fn reloads(self) -> bool {
        self.reload >= 208
    }

    fn build(self) -> LoadOptions {
        let mut options = LoadOptions::new();
        if let Some(timeout) = self.timeout {
            options = options.timeout(timeout.duration());
        }
        if let Some(timeout) = self.soft_timeout {
            options = options.soft_timeout(timeout.duration());
        }
        if self.fresh_only {
            options = options.fresh_only();
        }
        if self.reloads() { options.reload() } else { options }
    }
}

/// Notes a call's start, and returns its deadline too.
fn start(backend: &Backend, timeout: Option<Span>) -> (Origin, u64) {
    let record = backend.record();
    let deadline = record.now + timeout.unwrap_or(record.setup.wait_timeout).millis();
    (Origin { turn: record.turn, is_nested: record.is_in_loader }, deadline)
}

/// With the cache's loader if `owned`. `inside` is the key of the loader that calls.
pub fn one(
    backend: Backend,
    cache: Loading,
    key: Key,
    options: Options,
    owned: bool,
    inside: Option<Key>,
) -> Boxed<()> {
    Box::pin(async move {
        let (origin, deadline) = start(&backend, options.timeout);
        if options.reloads() {
            backend.record().fence(key);
        }
        let answer = if owned {
            cache.get_with_async(&key, options.build()).await
        } else {
            let load = |_| backend.clone().load(key, origin);
            cache.cache().get_or_load_with_async(&key, options.build(), load).await
        };
        let mut record = backend.record();
        record.progress += 1;
        match answer {
            Ok(served) => {
                record.check_value(key, origin.turn, &served.value);
                record.check_source(origin.turn, options, &served.value, served.source);
            }
            Err(error) => record.check_error(key, deadline, inside == Some(key), &error),
        }
    })
}

/// The loader leaves out the key `missing`.
pub async fn many(backend: Backend, cache: Loading, keys: Vec<Key>, missing: Key) {
    let (origin, deadline) = start(&backend, None);
    let load = |claimed| async {
        let (rows, _) = backend.clone().load_many(claimed, origin).await?;
        Ok::<_, Error>(rows.into_iter().filter(|(key, _)| *key != missing))
    };
    let results = cache.cache().get_or_load_many_async(&keys, load).await;
    assert_eq!(results.len(), keys.len());
    let record = backend.record();
    for (key, result) in keys.iter().zip(results) {
        match result {
            Ok(Some(value)) => record.check_value(*key, origin.turn, &value),
            Ok(None) => assert_eq!(*key, missing, "no loader left this key out"),
            Err(error) => record.check_error(*key, deadline, false, &error),
        }
    }
}

pub async fn warm_up(backend: Backend, cache: Loading, keys: Vec<Key>, concurrency: usize) {
    let (_, deadline) = start(&backend, None);
    let (sender, reports) = std::sync::mpsc::channel();
    let warm_up = cache.warm_up(keys.clone()).concurrency(concurrency).on_progress(move |step| {
        sender.send((*step.key, step.error.cloned())).unwrap();
    });
    let failures = warm_up.run_async().await;
    for (key, error) in &failures {
        backend.record().check_error(*key, deadline, false, error);
    }
    let mut reports: Vec<_> = reports.try_iter().collect();
    let reported = reports.iter().filter_map(|(key, error)| Some((*key, error.clone()?)));
    assert_eq!(reported.collect::<Vec<_>>(), failures);
    reports.sort_by_key(|(key, _)| *key);
    assert!(reports.iter().map(|(key, _)| key).eq(&keys), "each key is reported once");
}
