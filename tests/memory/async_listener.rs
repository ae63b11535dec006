//! A listener that runs on the user's executor.

use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Waker};

use herdless::RemovalCause::{self, Invalidated, Replaced};
use herdless::{Cache, Task};

type Log = Arc<Mutex<Vec<(u32, u32, RemovalCause)>>>;

const PANICS: u32 = 13;
const HANGS: u32 = 99;

/// A cache whose tasks the test runs by hand.
fn listening() -> (Cache<u32, u32>, mpsc::Receiver<Task>, Log) {
    let ((spawn, tasks), log) = (mpsc::channel(), Log::default());
    let heard = log.clone();
    let listen = move |key, value, cause| {
        let heard = heard.clone();
        async move {
            match value {
                PANICS => resume_unwind(Box::new("a panic that the test asked for")),
                HANGS => std::future::pending().await,
                _ => heard.lock().unwrap().push((key, value, cause)),
            }
        }
    };
    let builder =
        Cache::builder(10).async_removal_listener(move |task| _ = spawn.send(task), listen);
    (builder.build().unwrap(), tasks, log)
}

/// Polls each new task once, and returns those that are not done.
fn poll(tasks: &mpsc::Receiver<Task>) -> Vec<Task> {
    let mut tasks: Vec<_> = tasks.try_iter().collect();
    let mut context = Context::from_waker(Waker::noop());
    tasks.retain_mut(|task| std::pin::Pin::new(task).poll(&mut context).is_pending());
    tasks
}

#[test]
fn a_key_is_heard_in_order_and_a_panic_loses_only_its_own_call() {
    let (cache, tasks, log) = listening();
    [1, PANICS, 2].into_iter().for_each(|value| cache.insert(0, value));
    cache.invalidate(&0);
    assert!(log.lock().unwrap().is_empty(), "the listener ran on the writer");
    assert!(poll(&tasks).is_empty());
    assert_eq!(*log.lock().unwrap(), [(0, 1, Replaced), (0, 2, Invalidated)]);
}

#[test]
fn a_call_that_hangs_holds_up_its_own_key_alone_until_its_task_is_dropped() {
    let (cache, tasks, log) = listening();
    [HANGS, 1].into_iter().for_each(|value| cache.insert(0, value));
    let hanging = poll(&tasks);
    [(0, 2), (7, 1), (7, 2)].into_iter().for_each(|(key, value)| cache.insert(key, value));
    assert!(poll(&tasks).is_empty());
    assert_eq!(*log.lock().unwrap(), [(7, 1, Replaced)]);

    drop(hanging);
    cache.invalidate(&0);
    assert!(poll(&tasks).is_empty());
    assert_eq!(*log.lock().unwrap(), [(7, 1, Replaced), (0, 2, Invalidated)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn on_many_workers_each_key_is_still_heard_in_order() {
    let (tell, mut heard) = tokio::sync::mpsc::unbounded_channel();
    let listen = move |key: usize, value: u32, _| {
        let tell = tell.clone();
        async move {
            tokio::task::yield_now().await;
            tell.send((key, value)).unwrap();
        }
    };
    let builder =
        Cache::builder(10).async_removal_listener(|task| drop(tokio::spawn(task)), listen);
    let cache = builder.build().unwrap();
    (0..=500).for_each(|value| (0..4).for_each(|key| cache.insert(key, value)));
    drop(cache);
    let mut next = [0; 4];
    while let Some((key, value)) = heard.recv().await {
        assert_eq!(value, next[key]);
        next[key] += 1;
    }
    assert_eq!(next, [500; 4]);
}
