//! The loading calls, each as a future that judges its own result.

use arbitrary::Arbitrary;
use herdless::{Item, LoadError, LoadOptions, Served, Update, UpdateError};

use super::backend::{Backend, Order};
use super::executor::Boxed;
use super::record::{Error, Origin};
use super::{KEYS, Loading, Span};
use crate::{Key, Value};

/// The key that loaders for many keys leave out.
const LEFT_OUT: Key = KEYS - 1;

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
    (record.origin(), deadline)
}

/// Whose loader a call uses, and what that returns.
#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Item,
    Owned,
    OwnedEntry,
    Spawned,
    Optional,
    Certain,
}

/// `inside` is the key of the loader that calls.
pub fn one(
    backend: Backend,
    cache: Loading,
    key: Key,
    options: Options,
    shape: Shape,
    inside: Option<Key>,
) -> Boxed<()> {
    Box::pin(async move {
        let (origin, deadline) = start(&backend, options.timeout);
        let may_recurse = inside.is_some_and(|own| own == key || backend.record().setup.cycles);
        if options.reloads() {
            backend.record().overtake(key);
        }
        let (built, loader) = (options.build(), backend.clone());
        let entry = cache.cache().entry(key).options(built);
        let served = |served: Served<Value>| (served.value, Some(served.source));
        let answer = match shape {
            Shape::Owned => cache.get_with_async(&key, built).await.map(served),
            Shape::OwnedEntry => {
                cache.entry(key).options(built).get_async().await.map(|v| (v, None))
            }
            Shape::Spawned => {
                let load = move |_| loader.clone().load(key, loader.task_origin());
                entry.get_or_spawn(backend.spawner(), load).await.map(served)
            }
            Shape::Optional => {
                let load = async || match loader.load_value(key, origin).await {
                    (Order::Fail, _) => Err(vec![key]),
                    (Order::Absent, _) => {
                        backend.record().absent.insert(key);
                        Ok(None)
                    }
                    (_, value) => Ok(Some(value)),
                };
                let row = entry.get_or_load_optional_async(load).await;
                row.and_then(|row| Ok((row.ok_or(LoadError::NotFound)?, None)))
            }
            // It would panic where another call gets `Recursive`.
            Shape::Certain if !may_recurse => {
                let load = async || loader.load_value(key, origin).await.1;
                Ok((entry.get_or_insert_with_async(load).await, None))
            }
            Shape::Item | Shape::Certain => {
                let load = |_| loader.load(key, origin);
                cache.cache().get_or_load_with_async(&key, built, load).await.map(served)
            }
        };
        let mut record = backend.record();
        record.progress += 1;
        match answer {
            Ok((value, source)) => {
                record.check_value(key, origin.turn, &value);
                source.inspect(|&source| record.check_source(origin.turn, options, &value, source));
            }
            Err(error) => record.check_error(key, deadline, may_recurse, &error),
        }
    })
}

/// With the cache's loader if there are no `options`.
pub async fn many(backend: Backend, cache: Loading, keys: Vec<Key>, options: Option<Options>) {
    let (origin, deadline) = start(&backend, options.and_then(|options| options.timeout));
    let results = if let Some(options) = options {
        if options.reloads() {
            keys.iter().for_each(|key| backend.record().overtake(*key));
        }
        let load = |claimed| rows(backend.clone(), claimed, origin);
        cache.cache().get_or_load_many_with_async(&keys, options.build(), load).await
    } else {
        cache.get_many_async(&keys).await
    };
    assert_eq!(results.len(), keys.len());
    let record = backend.record();
    for (key, result) in keys.iter().zip(results) {
        match result.and_then(|row| row.ok_or(LoadError::NotFound)) {
            Ok(value) => record.check_value(*key, origin.turn, &value),
            Err(error) => record.check_error(*key, deadline, false, &error),
        }
    }
}

/// A loader for many keys, which leaves one out.
pub async fn rows(
    backend: Backend,
    keys: Vec<Key>,
    origin: Origin,
) -> Result<Vec<(Key, Item<Value>)>, Error> {
    let mut rows = backend.clone().load_many(keys, origin).await?;
    for (key, _) in rows.extract_if(.., |(key, _)| *key == LEFT_OUT) {
        backend.record().absent.insert(key);
    }
    Ok(rows)
}

pub async fn update(backend: Backend, cache: Loading, key: Key) {
    let (origin, deadline) = start(&backend, None);
    let (mut began, mut stored) = (None, None);
    let decide = async |current: Option<Value>| {
        {
            let record = backend.record();
            current.inspect(|value| record.check_value(key, record.turn, value));
            began = Some((record.turn, record.now));
        }
        match backend.clone().load_value(key, Origin { is_update: true, ..origin }).await {
            (Order::Fail, _) => Update::Keep,
            (Order::Absent, _) => Update::Remove,
            (_, value) => Update::Set(stored.insert(value).clone()),
        }
    };
    let result = cache.cache().entry(key).update_async(decide).await;
    let mut record = backend.record();
    record.progress += 1;
    match (result, began) {
        (Ok(_), Some(_)) => {
            stored.inspect(|value| record.check_value(key, record.turn, value));
        }
        (Err(UpdateError::Superseded), Some((turn, now))) => {
            assert!(record.may_have_lost_lease(key, turn, now), "nothing superseded the update");
        }
        (Err(UpdateError::Timeout), None) => assert!(record.now >= deadline),
        (result, _) => panic!("an update gave {result:?}"),
    }
}

pub async fn shut_down(backend: Backend, cache: Loading) {
    backend.record().has_begun_shutdown = true;
    cache.cache().shut_down_async().await;
    let mut record = backend.record();
    assert!(!record.has_background_loads(), "the shutdown did not wait for a load");
    record.has_shut_down = true;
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
