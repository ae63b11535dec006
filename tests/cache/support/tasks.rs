//! An executor that the test runs by hand. It polls tasks in the order in which they were woken.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use herdless::Task;
use parking_lot::Mutex;

/// More polls than any test needs in one run.
const LIVELOCK: usize = 100_000;

#[derive(Clone, Default)]
pub struct Tasks(Arc<Mutex<VecDeque<Arc<Spawned>>>>);

struct Spawned {
    tasks: Tasks,
    future: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl Wake for Spawned {
    fn wake(self: Arc<Self>) {
        self.tasks.0.lock().push_back(self.clone());
    }
}

/// The result of a task, once it has ended.
pub struct Output<T>(oneshot::Receiver<T>);

impl<T> Output<T> {
    pub fn take(&mut self) -> Option<T> {
        self.0.try_recv().expect("the task was dropped")
    }
}

impl Tasks {
    pub fn start<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Output<T> {
        let (sender, output) = oneshot::channel();
        let future = Mutex::new(Some(future.map(|value| drop(sender.send(value))).boxed()));
        Arc::new(Spawned { tasks: self.clone(), future }).wake();
        Output(output)
    }

    pub fn spawner(&self) -> impl Fn(Task) + Clone + Send + Sync + use<> {
        let tasks = self.clone();
        move |task| drop(tasks.start(task))
    }

    /// Polls until every task waits.
    #[track_caller]
    pub fn run(&self) {
        for _ in 0..LIVELOCK {
            let Some(task) = self.0.lock().pop_front() else { return };
            let (waker, mut future) = (task.clone().into(), task.future.lock());
            future.take_if(|future| future.poll_unpin(&mut Context::from_waker(&waker)).is_ready());
        }
        panic!("the tasks wake each other for ever");
    }
}

pub type Started<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// A call that has been polled once, and has to wait.
#[track_caller]
pub fn started<'a, T>(call: impl Future<Output = T> + 'a) -> Started<'a, T> {
    let mut call: Started<T> = Box::pin(call);
    assert!(poll(&mut call).is_pending(), "the call did not wait");
    call
}

pub fn poll<T>(call: &mut Started<T>) -> Poll<T> {
    call.as_mut().poll(&mut Context::from_waker(Waker::noop()))
}
