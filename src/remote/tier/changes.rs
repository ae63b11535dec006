//! This process's changes to the store: their steps, and retrying those that fail.
//!
//! Each change is a task, so it goes on when its caller does not. Until the store has made it, this
//! process takes no shared value that it covers.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cutoffs::Cutoffs;
use super::evidence::{Evidence, MONTH, Names, Place, Records};
use super::notices::NoticeComposer;
use super::report::{Draft, long_gone};
use crate::remote::background::{jittered, poll_pause, sleep, timeout};
use crate::remote::lease::{ServerLease, brief_lease};
use crate::remote::telemetry::{CacheTelemetry, Counted};
use crate::remote::transport::{Notice, Op, Priority, Reply, Request, Transport};
use crate::remote::{Error, ErrorKind, name, records};
use crate::runtime::pool::Pool;
use crate::runtime::signal::Signal;
use crate::runtime::task::Task;

/// More than this many are replaced by one invalidation of the whole namespace.
const MOST_UNCONFIRMED: usize = 100_000;
/// A refusal that is not known to pass is final once it has come this often.
const MOST_REFUSALS: u32 = 5;
/// A write that others overtake this often removes the value instead.
const MOST_WRITE_ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Whether the other processes are told to drop their copies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    StoreOnly,
    Everywhere,
}

/// Finished when a change's first attempt has ended.
pub(super) type Attempted = Arc<Signal<Result<(), Error>>>;

/// What is left to do of a change.
enum Work {
    /// Replaces a key's value in the order that the server decides. With `None`, removes it so.
    Write(Option<Draft>),
    Remove,
    /// Logs a tag's invalidation, and only then replaces its generation. A load that ends between
    /// the two finds the entry, and one that ends before both names the old generation.
    Tag {
        log: Option<records::TagHash>,
    },
    /// Replaces these generations of the namespace.
    All(Vec<Arc<str>>),
    Announce,
}

/// It outlives its cache, for as long as the fleet lives.
pub(super) struct Changes {
    transport: Weak<Transport>,
    names: Arc<Names>,
    notices: NoticeComposer,
    cutoffs: Arc<Cutoffs>,
    /// How long an invalidation's record is kept. Only values from earlier versions need that.
    record_keep: Duration,
    telemetry: Arc<CacheTelemetry>,
    /// One thread, started on need. Nothing on it blocks.
    tasks: Arc<Pool>,
    backlog: Mutex<Backlog>,
}

#[derive(Default)]
struct Backlog {
    /// The latest change of each key, tag and namespace, which takes the place of earlier ones.
    open: HashMap<Place, Open>,
    /// Those of `open` that no caller waits for.
    unconfirmed: usize,
    /// The latest change of a tag or the namespace that no caller waits for.
    latest_sweep: Vec<Attempted>,
    is_failing: bool,
    /// For keys that could not be named: whether an invalidation of all is due, and the last one.
    is_clear_planned: bool,
    last_clear: Option<Instant>,
}

impl Backlog {
    fn count(&self) -> usize {
        self.unconfirmed + usize::from(self.is_clear_planned)
    }
}

struct Open {
    attempted: Attempted,
    reach: Reach,
    is_unconfirmed: bool,
    /// Only its notice is missing.
    is_made: bool,
}

impl Changes {
    pub fn new(
        transport: &Arc<Transport>,
        names: Arc<Names>,
        notices: NoticeComposer,
        cutoffs: Arc<Cutoffs>,
        values_keep: Duration,
        telemetry: Arc<CacheTelemetry>,
    ) -> Arc<Self> {
        let (transport, record_keep) = (Arc::downgrade(transport), values_keep.max(MONTH));
        let (tasks, backlog) = (Pool::new(1), Mutex::default());
        Arc::new(Self {
            transport,
            names,
            notices,
            cutoffs,
            record_keep,
            telemetry,
            tasks,
            backlog,
        })
    }

    /// Replaces a key's value, or with `None` removes it. `ended` is told whether the first attempt
    /// was confirmed, before anybody else is.
    pub fn of_key(
        self: &Arc<Self>,
        key: &[u8],
        value: Option<Draft>,
        reach: Reach,
        ended: impl FnOnce(bool) + Send + 'static,
    ) -> Attempted {
        let place = (name::entry(&self.names.namespace, key).into(), None);
        let work = if value.is_some() { Work::Write(value) } else { Work::Remove };
        self.begin(place, work, self.notices.about_key(key), reach, Box::new(ended))
    }

    /// Invalidates a tag, or with `None` the namespace: once for each server that has its own records.
    pub fn of_tag(self: &Arc<Self>, tag: Option<&str>, reach: Reach) -> Vec<Attempted> {
        let Some(transport) = self.transport.upgrade() else { return Vec::new() };
        let Names { namespace, generations, .. } = &*self.names;
        let name = tag.map_or(generations[0].clone(), |tag| name::tag(namespace, tag).into());
        // A user's store may wrap a Cluster that other processes use directly.
        let has_copies = transport.driver.is_cluster() || !transport.driver.is_pipelined();
        let begin = |server| {
            let work = match tag {
                Some(tag) => Work::Tag { log: Some(records::tag_hash(tag)) },
                None => {
                    Work::All(generations[..if has_copies { generations.len() } else { 1 }].into())
                }
            };
            let notice = self.notices.about_tag(tag);
            self.begin((name.clone(), server), work, notice, reach, Box::new(drop))
        };
        let all: Vec<_> = transport.record_servers().into_iter().map(begin).collect();
        if reach == Reach::StoreOnly {
            self.backlog.lock().latest_sweep.clone_from(&all);
        }
        all
    }

    /// Invalidates the namespace, for a key that cannot be named. That costs every running load its
    /// result, so it is done at most once in an `interval`.
    pub fn of_unknown_key(self: &Arc<Self>, interval: Duration) {
        let mut backlog = self.backlog.lock();
        if mem::replace(&mut backlog.is_clear_planned, true) {
            return;
        }
        self.telemetry.set_unconfirmed(backlog.count());
        let pause = backlog.last_clear.map(|last| interval.saturating_sub(last.elapsed()));
        drop(backlog);
        let (changes, transport) = (self.clone(), self.transport.upgrade());
        self.tasks.spawn(Task::new(async move {
            let _even_if_the_fleet_is_dropped = transport;
            sleep(pause.unwrap_or_default()).await;
            let mut backlog = changes.backlog.lock();
            (backlog.is_clear_planned, backlog.last_clear) = (false, Some(Instant::now()));
            drop(backlog);
            changes.of_tag(None, Reach::StoreOnly);
        }));
    }

    /// Whether the store may still have values that a change of `place` covers.
    pub fn is_open(&self, place: &Place) -> bool {
        self.backlog.lock().open.get(place).is_some_and(|open| !open.is_made)
    }

    /// Lets changes that are on their way arrive before these entries are loaded, since they would
    /// otherwise undo the loads. That only saves work, so it does not wait for a failing store.
    pub async fn arrived<'a>(
        &self,
        entries: impl Iterator<Item = &'a Arc<str>>,
        patience: Duration,
    ) {
        let on_their_way: Vec<_> = {
            let Backlog { open, latest_sweep, is_failing, .. } = &*self.backlog.lock();
            if open.is_empty() || *is_failing {
                return;
            }
            let of_entries = entries.filter_map(|name| open.get(&(name.clone(), None)));
            let of_entries = of_entries.filter(|open| open.reach == Reach::StoreOnly);
            of_entries.map(|open| &open.attempted).chain(latest_sweep).cloned().collect()
        };
        timeout(patience, outcome_of(&on_their_way)).await;
    }

    fn begin(
        self: &Arc<Self>,
        place: Place,
        work: Work,
        notice: Notice,
        reach: Reach,
        ended: Box<dyn FnOnce(bool) + Send>,
    ) -> Attempted {
        let attempted = Arc::new(Signal::new());
        let mut backlog = self.backlog.lock();
        let earlier = backlog.open.remove(&place);
        let was_unconfirmed = earlier.as_ref().is_some_and(|earlier| earlier.is_unconfirmed);
        let is_unconfirmed = was_unconfirmed || reach == Reach::StoreOnly;
        let is_awaited = reach == Reach::Everywhere;
        let reach = earlier.as_ref().filter(|_| !is_awaited).map_or(reach, |earlier| earlier.reach);
        let open = Open { attempted: attempted.clone(), reach, is_unconfirmed, is_made: false };
        backlog.open.insert(place.clone(), open);
        backlog.unconfirmed += usize::from(is_unconfirmed && !was_unconfirmed);
        self.telemetry.set_unconfirmed(backlog.count());
        drop(backlog);

        let change = Change {
            changes: self.clone(),
            place,
            work,
            notice: (reach == Reach::Everywhere).then_some(notice),
            attempted: attempted.clone(),
        };
        let earlier = earlier.filter(|earlier| earlier.reach == Reach::StoreOnly);
        let (transport, earlier) = (self.transport.upgrade(), earlier.map(|it| it.attempted));
        self.tasks.spawn(Task::new(async move {
            let Some(transport) = transport else { return };
            // Nobody waited for that one, so it could otherwise overtake a write and remove it.
            timeout(transport.timeout, outcome_of(earlier.as_slice())).await;
            if is_awaited || change.update(|_| ()) {
                change.run(transport, ended).await;
            }
        }));
        self.bound_backlog();
        attempted
    }

    fn bound_backlog(self: &Arc<Self>) {
        let mut backlog = self.backlog.lock();
        if backlog.unconfirmed <= MOST_UNCONFIRMED {
            return;
        }
        let is_announced = backlog.open.values().any(|open| open.reach == Reach::Everywhere);
        let replaced: Vec<_> = backlog.open.keys().cloned().collect();
        // It keeps the changes below from coming back here.
        backlog.unconfirmed = 0;
        backlog.open.values_mut().for_each(|open| open.is_unconfirmed = false);
        drop(backlog);
        self.of_tag(None, if is_announced { Reach::Everywhere } else { Reach::StoreOnly });
        let mut backlog = self.backlog.lock();
        for place in replaced.iter().filter(|place| place.0 != self.names.generations[0]) {
            let removed = backlog.open.remove(place);
            backlog.unconfirmed -= usize::from(removed.is_some_and(|open| open.is_unconfirmed));
        }
    }
}

/// The first error, once all have ended.
pub(super) async fn outcome_of(changes: &[Attempted]) -> Result<(), Error> {
    let mut result = Ok(());
    for attempted in changes {
        attempted.finished().await;
        result = result.and(attempted.result().cloned().unwrap_or(Ok(())));
    }
    result
}

/// One change, owned by its task.
struct Change {
    changes: Arc<Changes>,
    place: Place,
    work: Work,
    notice: Option<Notice>,
    attempted: Attempted,
}

impl Change {
    async fn run(mut self, transport: Arc<Transport>, ended: Box<dyn FnOnce(bool) + Send>) {
        let mut outcome = self.attempt(&transport).await;
        let mut is_open = self.settle(&outcome);
        if let Err(error) = &outcome {
            self.changes.telemetry.not_confirmed(error);
        }
        ended(outcome.is_ok());
        self.attempted.finish(outcome.clone());
        drop(transport);

        let (mut pause, mut refusals) = (FIRST_PAUSE, 0);
        while let (Err(error), true) = (&outcome, is_open) {
            refusals += u32::from(!error.may_pass());
            if refusals == MOST_REFUSALS {
                // A key's change has left a cutoff of its own.
                if matches!(self.work, Work::Tag { .. } | Work::All(_)) {
                    self.changes.cutoffs.record_all();
                }
                return self.changes.telemetry.warn(Counted::Refused, error);
            }
            sleep(jittered(pause)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
            let transport = self.changes.transport.upgrade().filter(|_| self.update(|_| ()));
            let Some(transport) = transport else { return };
            outcome = self.attempt(&transport).await;
            is_open = self.settle(&outcome);
        }
    }

    /// Records an attempt, and says whether another is due.
    fn settle(&self, outcome: &Result<(), Error>) -> bool {
        self.changes.backlog.lock().is_failing = outcome.as_ref().is_err_and(Error::may_pass);
        let is_made = matches!(self.work, Work::Announce);
        let is_open = self.update(|open| match (outcome, &mut *open) {
            (Err(_), Some(open)) => (open.is_unconfirmed, open.is_made) = (true, is_made),
            _ => *open = None,
        });
        self.changes.bound_backlog();
        is_open && outcome.is_err()
    }

    /// Changes or removes this change's entry in the backlog. `false` if it has none any more.
    fn update(&self, change: impl FnOnce(&mut Option<Open>)) -> bool {
        let backlog = &mut *self.changes.backlog.lock();
        let is_own = |open: &Open| Arc::ptr_eq(&open.attempted, &self.attempted);
        if !backlog.open.get(&self.place).is_some_and(is_own) {
            return false;
        }
        let count =
            |open: &Option<Open>| usize::from(open.as_ref().is_some_and(|it| it.is_unconfirmed));
        let mut open = backlog.open.remove(&self.place);
        backlog.unconfirmed -= count(&open);
        change(&mut open);
        backlog.unconfirmed += count(&open);
        backlog.open.extend(open.map(|open| (self.place.clone(), open)));
        self.changes.telemetry.set_unconfirmed(backlog.count());
        true
    }

    /// After a failure, `work` is the part that is still to do.
    async fn attempt(&mut self, transport: &Arc<Transport>) -> Result<(), Error> {
        let (name, keep) = (self.place.0.clone(), self.changes.record_keep);
        let (outcome, rest) = match mem::replace(&mut self.work, Work::Announce) {
            Work::Write(value) => match self.write(transport, value).await {
                // A write that may still arrive must not remove a later one by its retry either.
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    (Err(error), Work::Write(None))
                }
                outcome => (outcome, Work::Remove),
            },
            Work::Remove => (self.remove(transport).await, Work::Remove),
            Work::Announce => (self.announce(transport).await, Work::Announce),
            Work::Tag { log } => {
                let mut logged = Ok(());
                if let Some(tag) = log {
                    let op = Op::Log { tag, keep: MONTH };
                    logged = self.send(transport, &self.changes.names.log, op).await;
                }
                let rest = Work::Tag { log: log.filter(|_| logged.is_err()) };
                // On a Cluster the log's node may be the only one that is down.
                if logged.is_ok() || transport.driver.is_cluster() {
                    let advanced = self.send(transport, &name, Op::Advance { keep }).await;
                    let announced =
                        if advanced.is_ok() { self.announce(transport).await } else { advanced };
                    logged = logged.and(announced);
                }
                (logged, rest)
            }
            Work::All(names) => {
                let advance = |name| self.send(transport, name, Op::Advance { keep });
                let sent: Vec<_> = names.iter().map(advance).collect();
                let (mut outcome, mut failed) = (Ok(()), Vec::new());
                for (name, sent) in names.iter().zip(sent) {
                    outcome = outcome.and(sent.await.inspect_err(|_| failed.push(name.clone())));
                }
                if failed.len() < names.len() {
                    outcome = outcome.and(self.announce(transport).await);
                }
                (outcome, Work::All(failed))
            }
        };
        if !outcome.as_ref().is_err_and(Error::is_of_the_notice) {
            self.work = rest;
        }
        outcome
    }

    fn send(
        &self,
        transport: &Arc<Transport>,
        name: &Arc<str>,
        op: Op,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let request = Request { name: name.clone(), op, server: self.place.1 };
        let pending = transport.batch().add(request, Priority::Change);
        async { pending.await.map(drop) }
    }

    async fn remove(&self, transport: &Arc<Transport>) -> Result<(), Error> {
        self.send(transport, &self.place.0, Op::Invalidate { notice: self.notice.clone() }).await
    }

    async fn announce(&self, transport: &Arc<Transport>) -> Result<(), Error> {
        let Some(notice) = self.notice.clone() else { return Ok(()) };
        let sent = self.send(transport, &self.place.0, Op::Announce { notice });
        sent.await.map_err(Error::of_the_notice)
    }

    /// Takes the key's lease, and stores the value if it still has that. Any later change ends the
    /// lease, so the server alone decides the order, however late a request arrives.
    async fn write(&self, transport: &Arc<Transport>, value: Option<Draft>) -> Result<(), Error> {
        let (names, name) = (&*self.changes.names, &self.place.0);
        let Some(notice) = &self.notice else { return self.remove(transport).await };
        names.locate(transport).await;
        let home = names.home(transport, name);
        let ids =
            value.as_ref().map(|value| value.lasting_records(names, home)).unwrap_or_default();
        for attempt in 1..=MOST_WRITE_ATTEMPTS {
            let lease = ServerLease::new(transport, name.clone(), brief_lease(transport.timeout))?;
            let (mut batch, mut records) = (transport.batch(), Records::default());
            let seized = lease.seize(&mut batch);
            records.request(&mut batch, &ids, Priority::Change);
            drop(batch);
            if let Reply::Won { incarnation, .. } = seized.await? {
                let evidence = Evidence { generations: records.get_all(&ids).await?, incarnation };
                let sealed = value
                    .as_ref()
                    .map_or_else(long_gone, |it| it.seal(evidence.proof(home.copy), None));
                // A later change of this process has made the removal needless.
                if value.is_none() && !self.update(|_| ()) {
                    return Ok(());
                }
                if lease.write(sealed, notice.clone()).await?.is_done() {
                    return Ok(());
                }
            }
            if value.is_none() && !self.update(|_| ()) {
                return Ok(());
            }
            sleep(poll_pause(attempt)).await;
        }
        self.remove(transport).await
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        self.update(|open| *open = None);
        self.attempted.finish(Err(Error::unavailable("the change could not be started")));
    }
}
