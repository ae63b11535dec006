//! Busy replicas, with invalidations racing their loads.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::eventually;
use crate::replica::{KEY, Replica, numbers};
use crate::servers::Backend;

on_backends!([memory, redis, memcached]:
    no_load_from_before_an_invalidation_survives_it,
    a_burst_of_cold_keys_is_shared_without_falling_back,
);

fn no_load_from_before_an_invalidation_survives_it(backend: Backend) {
    let (source, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let read = |cache: &Replica| -> u64 {
        let load = || {
            let version = source.load(SeqCst);
            thread::yield_now();
            Ok::<_, ()>(version.to_string())
        };
        cache.get_or_load(KEY, load).unwrap().parse().unwrap()
    };
    let replicas = backend.replicas::<3>();
    let [witness] = backend.replicas();
    // With no copy of its own, it shows what the store holds.
    witness.set_capacity(0);
    thread::scope(|scope| {
        for cache in replicas.iter().cycle().take(6) {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    read(cache);
                    thread::sleep(Duration::from_micros(200));
                }
            });
        }
        let writer = scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(6);
            for version in 1..=200 {
                let cache = random.choice(&replicas).unwrap();
                source.store(version, SeqCst);
                cache.invalidate_everywhere(KEY).unwrap();
                if random.u8(..4) == 0 {
                    assert_eq!([read(cache), read(&witness)], [version; 2]);
                }
            }
        });
        let written = writer.join();
        is_over.store(true, SeqCst);
        written.unwrap();
    });
    if backend.has_notices {
        eventually("all agree", || replicas.iter().all(|cache| read(cache) == 200));
    }
}

fn a_burst_of_cold_keys_is_shared_without_falling_back(backend: Backend) {
    let (keys, loaded): (Vec<u32>, _) = ((0..1000).collect(), Mutex::new(HashSet::new()));
    let load = |key| assert!(loaded.lock().unwrap().insert(key), "{key} was loaded twice");
    let [bulk, tasks] = [(); 2].map(|()| numbers(&backend.fleet()));
    thread::scope(|scope| {
        scope.spawn(|| {
            let values = bulk.get_or_load_many(&keys, |keys| {
                keys.iter().copied().for_each(load);
                Ok::<_, ()>(keys.into_iter().map(|key| (key, key)))
            });
            assert!(values.into_iter().eq(keys.iter().map(|key| Ok(Some(*key)))));
        });
        let calls = keys.iter().rev().map(|key| {
            tasks.get_or_load_async(key, move || async move {
                load(*key);
                Ok::<_, ()>(*key)
            })
        });
        let values = futures::executor::block_on(futures::future::join_all(calls));
        assert!(values.into_iter().eq(keys.iter().rev().map(|key| Ok(*key))));
    });
    assert_eq!(loaded.into_inner().unwrap().len(), keys.len());
}
