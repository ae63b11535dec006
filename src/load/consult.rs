//! The steps that a shared tier adds to a load: asking it before the loader runs, and reporting
//! to it before the result is stored. Without a tier each returns at once.
//!
//! An old shared value is never handed to a caller from here. It goes into the local cache and
//! everybody looks again, so the engine's rules on who may take it apply unchanged.

use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::driver::{LeasedKey, NotRun, WaitRules, complete};
use super::holder::LeaseRef;
use super::tier::{
    Advice, Inquiry, Keep, Loaded, Need, Report, Round, SharedLease, SharedTier, Staleness,
};
use super::{Host, Services};
use crate::runtime::park::Caller;
use crate::runtime::time::Nanos;
use crate::value::item::{Item, Source, StoreMode};
use crate::value::lifetime::Overrides;

/// How long callers take the old value before one asks again whether the other process is done.
const DEFERRAL: Nanos = 100_000_000;
/// How long a local lease is held for one trip to the tier, which a backlog can make slow.
const LONGEST_TRIP: Nanos = 600_000_000_000;

/// A load's shared lease, if it has one. A clone can free it while the loader hangs.
#[derive(Clone, Default)]
pub(super) struct SharedLeaseSlot(Option<Arc<Mutex<Option<SharedLease>>>>);

impl SharedLeaseSlot {
    pub fn take(&self) -> Option<SharedLease> {
        self.0.as_ref()?.lock().take()
    }

    pub fn longest_hold(&self) -> Nanos {
        self.0.as_ref().and_then(|slot| Some(slot.lock().as_ref()?.longest_hold)).unwrap_or(0)
    }
}

fn need<K, V, H: Host<K, V>, T>(
    leased: &LeasedKey<K, V, H, T>,
    takes_old: bool,
    now: Nanos,
) -> Need {
    match leased.holder.flight().history.life {
        _ if leased.servable_as == Some(Source::Fresh) => Need::Refresh,
        _ if !takes_old => Need::Value(Staleness::Stale),
        Some(life) if life.may_revalidate(now) => Need::Value(Staleness::Stale),
        Some(life) if !life.is_gone(now) => Need::Value(Staleness::IfError),
        _ => Need::Value(Staleness::Gone),
    }
}

/// One trip. `None` if it was cut off.
async fn ask<K, V, H: Host<K, V>, T>(
    services: &Services<K, V>,
    tier: &dyn SharedTier<K, V>,
    leased: &mut [LeasedKey<K, V, H, T>],
    rules: WaitRules,
    round: Round,
) -> Option<Vec<Advice<V>>> {
    leased.iter_mut().for_each(|one| one.holder.note_tag_generation());
    let advice = {
        let now = services.clock.exact();
        let keys: Vec<_> = leased
            .iter()
            .map(|one| Inquiry {
                key: &one.key,
                hash: one.holder.lease.hash,
                need: need(one, rules.takes_old, now),
            })
            .collect();
        tier.consult(&keys, round)
    };
    Caller::Task.timeout(&services.clock, rules.cut_off, advice).await
}

/// Stores a shared value in place of a load.
fn store<K, V: Clone, H: Host<K, V>, T>(
    leased: LeasedKey<K, V, H, T>,
    item: Item<V>,
    is_fresh: bool,
) -> (T, NotRun<V>) {
    let LeasedKey { holder, key, owner, .. } = leased;
    let stored = catch_unwind(AssertUnwindSafe(|| match is_fresh {
        true => complete(holder, || key, Some(item)),
        false => {
            holder.store_old(key, item);
            None
        }
    }));
    (
        owner,
        stored
            .map_or_else(NotRun::Panicked, |value| value.map_or(NotRun::LookAgain, NotRun::Taken)),
    )
}

/// For leases that queue at the cap: takes the values that the tier has already.
pub(super) async fn read<K, V: Clone, H: Host<K, V>, T>(
    services: &Services<K, V>,
    leased: &mut Vec<LeasedKey<K, V, H, T>>,
    rules: WaitRules,
    not_run: &mut Vec<(T, NotRun<V>)>,
) {
    let Some(tier) = services.tier.get() else { return };
    let round = Round { number: 0, time_left: Duration::ZERO, claims: false };
    let rules = WaitRules { cut_off: rules.until, ..rules };
    let Some(advice) = ask(services, &**tier, leased, rules, round).await else { return };
    for (one, advice) in take(leased).into_iter().zip(advice) {
        // Queued, it is spared by invalidations, which may have come after the read.
        let is_spared = || one.holder.flight().was_spared();
        match advice {
            Advice::Fresh(_) | Advice::Old(_) if is_spared() => leased.push(one),
            Advice::Fresh(_) | Advice::Old(_) if !one.holder.leave_queue(0) || is_spared() => {
                not_run.push(one.stop(NotRun::LookAgain));
            }
            Advice::Fresh(item) => not_run.push(store(one, item, true)),
            Advice::Old(item) => not_run.push(store(one, item, false)),
            Advice::Busy | Advice::Load(_) => leased.push(one),
        }
    }
}

/// Asks about every lease until none is left waiting, or one is to be loaded. The others are
/// then given up, so that no process waits for a shared lease while it holds one.
pub(super) async fn claim<K, V: Clone, H: Host<K, V>, T>(
    services: &Services<K, V>,
    to_load: &mut Vec<LeasedKey<K, V, H, T>>,
    rules: WaitRules,
    not_run: &mut Vec<(T, NotRun<V>)>,
) {
    let Some(tier) = services.tier.get() else { return };
    let mut busy = take(to_load);
    let mut round = Round { number: 0, time_left: Duration::MAX, claims: true };
    loop {
        let is_lost = |one: &mut LeasedKey<K, V, H, T>| !one.holder.lease.renew(LONGEST_TRIP);
        not_run.extend(busy.extract_if(.., is_lost).map(|one| one.stop(NotRun::LookAgain)));
        if busy.is_empty() {
            return;
        }
        let Some(advice) = ask(services, &**tier, &mut busy, rules, round).await else {
            return not_run.extend(busy.into_iter().map(|one| one.stop(NotRun::Late)));
        };
        let now = services.clock.exact();
        for (mut one, advice) in take(&mut busy).into_iter().zip(advice) {
            match advice {
                Advice::Fresh(item) => not_run.push(store(one, item, true)),
                Advice::Old(item) => not_run.push(store(one, item, false)),
                Advice::Load(lease) => {
                    one.shared_lease = SharedLeaseSlot(Some(Arc::new(Mutex::new(lease))));
                    to_load.push(one);
                }
                // Without a pause each call on a hot key would go to the server.
                Advice::Busy if one.servable_as.is_some() => {
                    one.holder.defer(now + DEFERRAL);
                    not_run.push((one.owner, NotRun::LookAgain));
                }
                Advice::Busy => busy.push(one),
            }
        }
        let time_left = rules.until.saturating_sub(now);
        if time_left == 0 || !to_load.is_empty() {
            let why = || if time_left == 0 { NotRun::Late } else { NotRun::LookAgain };
            return not_run.extend(busy.into_iter().map(|one| one.stop(why())));
        }
        (round.number, round.time_left) = (round.number + 1, Duration::from_nanos(time_left));
    }
}

/// Shares the loader's items, and frees the shared leases. No items means that it failed.
/// What supersedes a load on either side does so on both.
pub(super) async fn report<K, V, H: Host<K, V>, T>(
    leased: &[LeasedKey<K, V, H, T>],
    items: &mut [Option<Item<V>>],
) {
    let Some(tier) = leased.first().and_then(|one| one.holder.lease.host.services().tier.get())
    else {
        return;
    };
    let answers = {
        let reports = leased.iter().enumerate().map(|(index, one)| Report {
            lease: one.shared_lease.take(),
            result: items.get(index).map_or(Loaded::Failure, |item| loaded(one, item.as_ref())),
        });
        tier.report(reports.collect())
    };
    for ((keep, one), item) in answers.await.into_iter().zip(leased).zip(items) {
        let LeaseRef { host, hash, flight, .. } = &one.holder.lease;
        match (keep, item) {
            (Keep::Yes(Some(ttl)), Some(item)) => item.overrides.ttl = Some(ttl),
            (Keep::Yes(_), _) => {}
            (Keep::No, _) => _ = host.engine(|engine| engine.release(*hash, flight)),
        }
    }
}

fn loaded<'a, K, V, H: Host<K, V>, T>(
    leased: &LeasedKey<K, V, H, T>,
    item: Option<&'a Item<V>>,
) -> Loaded<'a, V> {
    if !leased.holder.lease.renew(LONGEST_TRIP) {
        return Loaded::Failure;
    }
    let Some(Item { value: Some(value), overrides, mode: StoreMode::Store | StoreMode::Unchanged }) =
        item
    else {
        return Loaded::Nothing;
    };
    let computed =
        || leased.holder.lease.host.engine(|e| e.settings.ttl_of.as_ref()?(&leased.key, value))?;
    match catch_unwind(AssertUnwindSafe(|| overrides.ttl.or_else(computed))) {
        Ok(ttl) if !leased.holder.is_outdated(overrides) => {
            Loaded::Value(value, Overrides { ttl, ..overrides.clone() })
        }
        // After a panic, storing the value asks again and reports the panic as the load's.
        _ => Loaded::Failure,
    }
}
