//! Which loaders wait for which loads, across all caches.
//!
//! It finds the cycles that would never end. And since a loader that waits is not using the
//! backend, it lends that loader's permit to one of the loads that it is waiting for. Only loaders
//! that wait and loads that find the cap full come here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::backend::Permit;
use super::running::{self, LoaderId};
use crate::runtime::signal::Signal;

static GRAPH: Mutex<Graph> = Mutex::new(Graph::new());

/// How long a chain of loaders, each waiting for the next, may be before it looks like a cycle.
const USUAL_DEPTH: usize = 4;

/// Its nodes are the ids of flights. A batch goes by the id of its first.
struct Graph {
    /// How many waits there are of the first for the second.
    edges: BTreeMap<(u64, u64), usize>,
    /// The same, with the awaited first.
    reversed: BTreeMap<(u64, u64), usize>,
    /// How many waits each loader has.
    waiting: BTreeMap<LoaderId, usize>,
    /// The nodes whose waits are the cache's own doing: batches of several keys, and loads that are
    /// held back for their key's earlier loaders. Each is counted once for each of its links.
    imposed: BTreeMap<u64, usize>,
    requests: BTreeMap<u64, Request>,
    /// The requests that nobody has granted yet.
    unmet: BTreeSet<LoaderId>,
    /// The borrower of each loader that has lent its permit.
    lent: BTreeMap<u64, u64>,
}

struct Request {
    cache: usize,
    granted: Arc<Signal<()>>,
    source: Source,
}

/// Whose permit a borrower runs under.
enum Source {
    Nobody,
    Lender(u64),
    /// Its lender has ended.
    Bequest(#[expect(dead_code, reason = "it is only held")] Permit<'static>),
}

fn count<T: Ord>(counts: &mut BTreeMap<T, usize>, key: T) {
    *counts.entry(key).or_default() += 1;
}

fn uncount<T: Ord>(counts: &mut BTreeMap<T, usize>, key: T) {
    if let Some(count @ 2..) = counts.remove(&key) {
        counts.insert(key, count - 1);
    }
}

fn neighbours(edges: &BTreeMap<(u64, u64), usize>, id: u64) -> impl Iterator<Item = u64> {
    edges.range((id, 0)..=(id, u64::MAX)).map(|(&(_, other), _)| other)
}

/// Changes the graph at the node `id`, and makes the loans that this allows. The borrowers are woken
/// outside the lock.
fn change<R>(id: u64, change: impl FnOnce(&mut Graph) -> R) -> R {
    let mut graph = GRAPH.lock();
    let (result, granted) = (change(&mut graph), graph.lend_through(id));
    drop(graph);
    granted.iter().for_each(|signal| _ = signal.finish(()));
    result
}

/// The loader that will run a queued flight: that of its batch, if it has joined one.
pub(super) fn loader_of(flight: u64) -> u64 {
    GRAPH.lock().awaited_by(flight).next().unwrap_or(flight)
}

/// Whether this thread is at the end of an unusually long chain of loaders.
pub(super) fn is_deeply_nested() -> bool {
    let own = running::loaders();
    if own.is_empty() {
        return false;
    }
    let (graph, mut level) = (GRAPH.lock(), BTreeSet::from_iter(own.iter().map(|it| it.id)));
    for _ in own.len()..USUAL_DEPTH {
        level = level.into_iter().flat_map(|id| neighbours(&graph.reversed, id)).collect();
    }
    !level.is_empty()
}

impl Graph {
    const fn new() -> Self {
        Self {
            edges: BTreeMap::new(),
            reversed: BTreeMap::new(),
            waiting: BTreeMap::new(),
            imposed: BTreeMap::new(),
            requests: BTreeMap::new(),
            unmet: BTreeSet::new(),
            lent: BTreeMap::new(),
        }
    }

    fn awaited_by(&self, id: u64) -> impl Iterator<Item = u64> {
        neighbours(&self.edges, id)
    }

    fn add_edge(&mut self, waiter: u64, awaited: u64) {
        count(&mut self.edges, (waiter, awaited));
        count(&mut self.reversed, (awaited, waiter));
    }

    fn remove_edge(&mut self, waiter: u64, awaited: u64) {
        uncount(&mut self.edges, (waiter, awaited));
        uncount(&mut self.reversed, (awaited, waiter));
    }

    /// The first node that `is_wanted`, among `from` and those that `next` leads to from there.
    fn search<I: Iterator<Item = u64>>(
        from: u64,
        next: impl Fn(u64) -> I,
        is_wanted: impl Fn(u64) -> bool,
    ) -> Option<u64> {
        let (mut seen, mut to_visit) = (BTreeSet::from([from]), vec![from]);
        let mut found = Some(from).filter(|&id| is_wanted(id));
        while found.is_none() {
            let new = next(to_visit.pop()?).filter(|&id| seen.insert(id));
            found = new.inspect(|&id| to_visit.push(id)).find(|&id| is_wanted(id));
        }
        found
    }

    fn cycle(&self, awaited: u64, own: &[LoaderId]) -> Option<Cycle> {
        let is_own = |id| own.iter().any(|loader| loader.id == id);
        Self::search(awaited, |id| self.awaited_by(id), is_own)?;
        let is_users = |id| !self.imposed.contains_key(&id);
        let next = |id| self.awaited_by(id).filter(move |_| is_users(id));
        let is_real = Self::search(awaited, next, |id| is_own(id) && is_users(id)).is_some();
        Some(if is_real { Cycle::OfLoaders } else { Cycle::Imposed })
    }

    /// Makes the loans whose path leads through the node `id`. The others have been made already.
    fn lend_through(&mut self, id: u64) -> Vec<Arc<Signal<()>>> {
        if self.unmet.is_empty() || neighbours(&self.reversed, id).next().is_none() {
            return Vec::new();
        }
        let is_idle = |loader: &LoaderId| !self.lent.contains_key(&loader.id);
        let idle: Vec<_> = self.waiting.keys().copied().filter(is_idle).collect();
        let mut granted = Vec::new();
        for lenders in idle.chunk_by(|one, next| one.cache == next.cache) {
            for &lender in lenders {
                if self.borrower(id, lender.cache).is_none() {
                    break;
                }
                granted.extend(self.lend_from(lender));
            }
        }
        granted
    }

    /// An unmet request for a permit of `cache` that the node `from` is waiting for, or is itself.
    fn borrower(&self, from: u64, cache: usize) -> Option<u64> {
        self.unmet.range(LoaderId::all_of(cache)).next()?;
        // A load that queues at another cache's cap is waiting for that cache's loaders.
        let holders = |id| {
            let queued = self.requests.get(&id).filter(|it| matches!(it.source, Source::Nobody));
            let loaders = queued.map(|queued| self.waiting.range(LoaderId::all_of(queued.cache)));
            loaders.into_iter().flatten().map(|(loader, _)| loader.id)
        };
        let next = |id| self.awaited_by(id).chain(holders(id));
        Self::search(from, next, |id| self.unmet.contains(&LoaderId { cache, id }))
    }

    fn lend_from(&mut self, LoaderId { cache, id: lender }: LoaderId) -> Option<Arc<Signal<()>>> {
        let id = self.borrower(lender, cache)?;
        self.unmet.remove(&LoaderId { cache, id });
        self.lent.insert(lender, id);
        let request = self.requests.get_mut(&id)?;
        request.source = Source::Lender(lender);
        Some(request.granted.clone())
    }

    /// Has whoever borrows from the loader `id` run under `source`. Gives that back if nobody does.
    fn pass_on(&mut self, id: u64, source: Source) -> Option<Source> {
        let Some(borrower) = self.lent.remove(&id) else { return Some(source) };
        if let Source::Lender(lender) = source {
            self.lent.insert(lender, borrower);
        }
        self.requests.get_mut(&borrower)?.source = source;
        None
    }
}

/// Why a wait would never end.
pub(super) enum Cycle {
    OfLoaders,
    /// The cache made it, by a batch or by holding a load back. One more load breaks it.
    Imposed,
}

/// While this lives, the loaders that its thread was inside of wait for a load.
#[derive(Default)]
pub(super) struct Wait {
    loaders: Vec<LoaderId>,
    awaited: u64,
}

impl Wait {
    pub fn begin(awaited: u64) -> Result<Self, Cycle> {
        let loaders = running::loaders();
        if !loaders.is_empty() {
            change(awaited, |graph| {
                graph.cycle(awaited, &loaders).map_or(Ok(()), Err)?;
                for &loader in &loaders {
                    graph.add_edge(loader.id, awaited);
                    count(&mut graph.waiting, loader);
                }
                Ok(())
            })?;
        }
        Ok(Self { loaders, awaited })
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        for &loader in &self.loaders {
            let mut graph = GRAPH.lock();
            graph.remove_edge(loader.id, self.awaited);
            uncount(&mut graph.waiting, loader);
        }
    }
}

/// While this lives, the cache has a flight wait for a loader.
pub(super) struct Link {
    edge: (u64, u64),
    imposed: u64,
}

impl Link {
    /// The flight has joined this batch.
    pub fn to_batch(flight: u64, batch: u64) -> Self {
        change(batch, |graph| Self::add(graph, (flight, batch), batch))
    }

    /// The flight is held back for an earlier loader of its key. `None` if that waits for it.
    pub fn to_earlier(flight: u64, earlier: u64) -> Option<Self> {
        change(earlier, |graph| {
            let cycle = Graph::search(earlier, |id| graph.awaited_by(id), |id| id == flight);
            cycle.is_none().then(|| Self::add(graph, (flight, earlier), flight))
        })
    }

    fn add(graph: &mut Graph, edge: (u64, u64), imposed: u64) -> Self {
        graph.add_edge(edge.0, edge.1);
        count(&mut graph.imposed, imposed);
        Self { edge, imposed }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut graph = GRAPH.lock();
        graph.remove_edge(self.edge.0, self.edge.1);
        uncount(&mut graph.imposed, self.imposed);
    }
}

/// How many loads of one cache have asked for a loan and not ended. Relaxed: it rises before the
/// graph's lock grants a loan, and a lender has taken that lock again before it ends.
#[derive(Default)]
pub(super) struct Borrowers(AtomicUsize);

impl Borrowers {
    /// Asks for the permit of any loader that waits for this load, now or later.
    pub fn ask(&self, load: LoaderId) -> Loan<'_> {
        let granted = Arc::new(Signal::new());
        let request =
            Request { cache: load.cache, granted: granted.clone(), source: Source::Nobody };
        self.0.fetch_add(1, Ordering::Relaxed);
        change(load.id, |graph| {
            (graph.requests.insert(load.id, request), graph.unmet.insert(load))
        });
        Loan { borrowers: self, load, granted }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn are_any(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }
}

/// Frees the permit of a loader that has ended, once no borrower runs under it.
#[cold]
pub(super) fn bequeath(id: u64, permit: Permit<'_>) {
    let unwanted = GRAPH.lock().pass_on(id, Source::Bequest(permit.detach()));
    drop(unwanted);
}

/// A request for a loan, and then the loan. Dropping it gives that back.
pub(super) struct Loan<'c> {
    borrowers: &'c Borrowers,
    load: LoaderId,
    pub granted: Arc<Signal<()>>,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut graph = GRAPH.lock();
        graph.unmet.remove(&self.load);
        let source = graph.requests.remove(&self.load.id).map(|request| request.source);
        if let Some(Source::Lender(lender)) = &source {
            graph.lent.remove(lender);
        }
        let freed = source.and_then(|source| graph.pass_on(self.load.id, source));
        let granted = match freed {
            Some(Source::Lender(id)) => graph.lend_from(LoaderId { id, ..self.load }),
            _ => None,
        };
        drop(graph);
        drop(freed);
        granted.inspect(|signal| _ = signal.finish(()));
        self.borrowers.0.fetch_sub(1, Ordering::Relaxed);
    }
}
