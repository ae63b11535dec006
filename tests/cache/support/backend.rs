//! A backend whose every query waits for the test to answer it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::Sender;

use futures::channel::oneshot;
use herdless::{Item, LoadError, Previous};
use parking_lot::Mutex;

use super::panic_quietly;

pub type Value = Result<u32, LoadError<Down>>;

#[derive(Debug, PartialEq)]
pub struct Down;

#[derive(Clone)]
pub enum Reply {
    Value(u32),
    Item(Item<u32>),
    Fail,
    Panic,
}

/// A load that has begun. Dropping it fails the load.
pub struct Query {
    pub key: u32,
    pub previous: Option<Previous<u32>>,
    reply: oneshot::Sender<Reply>,
}

impl Query {
    pub fn reply(self, reply: Reply) {
        assert!(self.reply.send(reply).is_ok(), "the load was cancelled");
    }

    pub fn answer(self, value: u32) {
        self.reply(Reply::Value(value));
    }

    pub fn fail(self) {
        self.reply(Reply::Fail);
    }

    pub fn is_cancelled(&self) -> bool {
        self.reply.is_canceled()
    }
}

pub struct Backend {
    queries: Sender<Query>,
    pub standing_reply: Mutex<Option<Reply>>,
    pub count: AtomicUsize,
    pub most_at_once: AtomicUsize,
    running: AtomicUsize,
}

struct Running<'b>(&'b AtomicUsize);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Backend {
    pub fn new(queries: Sender<Query>) -> Self {
        let [count, most_at_once, running] = Default::default();
        Self { queries, standing_reply: Mutex::default(), count, most_at_once, running }
    }

    async fn ask(&self, key: u32, previous: Option<Previous<u32>>) -> Reply {
        self.count.fetch_add(1, SeqCst);
        self.most_at_once.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        let _running = Running(&self.running);
        if let Some(reply) = self.standing_reply.lock().clone() {
            return reply;
        }
        let (reply, replied) = oneshot::channel();
        drop(self.queries.send(Query { key, previous, reply }));
        replied.await.unwrap_or(Reply::Fail)
    }

    pub async fn value(&self, key: u32) -> Result<u32, Down> {
        match self.ask(key, None).await {
            Reply::Value(value) => Ok(value),
            Reply::Item(_) => panic!("a plain loader cannot answer with an item"),
            Reply::Fail => Err(Down),
            Reply::Panic => panic_quietly(),
        }
    }

    pub async fn item(&self, key: u32, previous: Option<Previous<u32>>) -> Result<Item<u32>, Down> {
        match self.ask(key, previous).await {
            Reply::Value(value) => Ok(value.into()),
            Reply::Item(item) => Ok(item),
            Reply::Fail => Err(Down),
            Reply::Panic => panic_quietly(),
        }
    }
}
