//! Each way of putting a cache in front of the backend.

use std::time::{Duration, Instant};

use herdless::{Builder, Cache, Loader};
use parking_lot::{Condvar, Mutex};
use quick_cache::sync::GuardResult;

use crate::backend::{Backend, Refused, Row};

const CAPACITY: u64 = 100_000;

/// A cache with a backend of its own. `get` gives `None` for an error.
pub struct Contender {
    pub name: &'static str,
    pub backend: Backend,
    pub get: Box<dyn Fn(u64) -> Option<Row> + Sync>,
}

impl Contender {
    fn new(
        name: &'static str,
        get: impl Fn(u64, &Backend) -> Option<Row> + Sync + 'static,
    ) -> Self {
        let backend = Backend::default();
        Self { name, backend: backend.clone(), get: Box::new(move |key| get(key, &backend)) }
    }
}

pub fn herdless() -> Builder<u64, Row> {
    Cache::builder(CAPACITY)
}

pub fn get_then_insert(name: &'static str, settings: Builder<u64, Row>) -> Contender {
    let cache = settings.build().expect("valid settings");
    Contender::new(name, move |key, backend| {
        cache.get(&key).or_else(|| backend.query().ok().inspect(|row| cache.insert(key, *row)))
    })
}

pub fn get_or_load(name: &'static str, settings: Builder<u64, Row>) -> Contender {
    let cache = settings.build().expect("valid settings");
    Contender::new(name, move |key, backend| cache.get_or_load(&key, || backend.query()).ok())
}

pub fn own_loader(name: &'static str, settings: Builder<u64, Row>) -> Contender {
    let backend = Backend::default();
    let loader = Loader::blocking({
        let backend = backend.clone();
        move |_key, _previous| backend.query().map(Into::into)
    });
    let cache = settings.build_loading(loader).expect("valid settings");
    Contender { name, backend, get: Box::new(move |key| cache.get(&key).ok()) }
}

type MokaBuilder = moka::sync::CacheBuilder<u64, Row, moka::sync::Cache<u64, Row>>;

pub fn moka() -> MokaBuilder {
    moka::sync::Cache::builder().max_capacity(CAPACITY)
}

pub fn try_get_with(name: &'static str, settings: MokaBuilder) -> Contender {
    let cache = settings.build();
    Contender::new(name, move |key, backend| cache.try_get_with(key, || backend.query()).ok())
}

/// moka has no jitter setting, but lets its user write one.
pub struct JitteredTtl(pub Duration, pub f64);

impl moka::Expiry<u64, Row> for JitteredTtl {
    fn expire_after_create(&self, _: &u64, _: &Row, _: Instant) -> Option<Duration> {
        Some(self.0.mul_f64(1.0 + self.1 * (2.0 * fastrand::f64() - 1.0)))
    }

    fn expire_after_update(
        &self,
        key: &u64,
        row: &Row,
        now: Instant,
        _: Option<Duration>,
    ) -> Option<Duration> {
        self.expire_after_create(key, row, now)
    }
}

/// moka has no limit on concurrent loads, but a semaphore around the query makes one.
pub fn moka_with_semaphore(name: &'static str, permits: usize) -> Contender {
    let (cache, free, freed) = (moka().build(), Mutex::new(permits), Condvar::new());
    Contender::new(name, move |key, backend| {
        let query = || {
            let mut permits = free.lock();
            freed.wait_while(&mut permits, |permits| *permits == 0);
            *permits -= 1;
            drop(permits);
            let row = backend.query();
            *free.lock() += 1;
            freed.notify_one();
            row
        };
        cache.try_get_with(key, query).ok()
    })
}

/// A caller that has waited for `timeout` asks the backend itself.
pub fn quick_cache(name: &'static str, timeout: Option<Duration>) -> Contender {
    let cache = quick_cache::sync::Cache::new(CAPACITY as usize);
    Contender::new(name, move |key, backend| {
        let row: Result<Row, Refused> = match cache.get_value_or_guard(&key, timeout) {
            GuardResult::Value(row) => Ok(row),
            GuardResult::Guard(guard) => backend.query().inspect(|row| {
                let _ = guard.insert(*row);
            }),
            GuardResult::Timeout => backend.query().inspect(|row| cache.insert(key, *row)),
        };
        row.ok()
    })
}
