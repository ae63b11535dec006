//! Turns a plan's streams into events. Every cache in a comparison gets the same ones.

use fastrand::Rng;

use super::plan::{Arrivals, Clients, GiveUp, Keys, Plan, Route, Stream, WriteKind};
use super::{Key, Millis};

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub id: usize,
    pub keys: Vec<Key>,
    pub route: Route,
    pub give_up: GiveUp,
    pub timeout: Millis,
    pub is_fresh_only: bool,
    pub has_other_error_type: bool,
}

pub enum Event {
    Write(WriteKind, Key),
    Request(Request),
}

/// In order of time. Within a millisecond, writes come before requests.
pub fn events(plan: &Plan) -> Vec<(Millis, Event)> {
    let mut seeds = Rng::with_seed(plan.seed);
    let mut events = Vec::new();
    let mut ids = 0..;
    for stream in &plan.streams {
        // Its own generator, so that a change to one stream leaves the others as they were.
        let rng = &mut seeds.fork();
        let mut next_key = key_source(&stream.keys, rng.fork());
        for at in arrival_times(stream, rng) {
            let event = match stream.write {
                Some(kind) => Event::Write(kind, next_key()),
                None => {
                    Event::Request(request(ids.next().unwrap(), &plan.clients, &mut next_key, rng))
                }
            };
            events.push((at, event));
        }
    }
    events.sort_by_key(|(at, event)| (*at, matches!(event, Event::Request(_))));
    events
}

fn request(
    id: usize,
    clients: &Clients,
    next_key: &mut dyn FnMut() -> Key,
    rng: &mut Rng,
) -> Request {
    let route = *rng.choice(&clients.routes).expect("a route");
    let give_up = *rng.choice(&clients.give_up).expect("a way to give up");
    let has_options = route != Route::LoadingBulk;
    let count = if route.is_bulk() { rng.usize(1..=clients.bulk_keys) } else { 1 };
    let mut keys: Vec<_> = (0..count).map(|_| next_key()).collect();
    keys.sort();
    keys.dedup();
    Request {
        id,
        keys,
        route,
        give_up: if has_options { give_up } else { GiveUp::Drop },
        timeout: rng.u64(clients.timeout.clone()),
        is_fresh_only: has_options && rng.f64() < clients.fresh_only,
        has_other_error_type: clients.two_error_types && id % 2 == 1,
    }
}

fn arrival_times(stream: &Stream, rng: &mut Rng) -> Vec<Millis> {
    let during = stream.during.clone();
    match stream.arrivals {
        Arrivals::Every(gap) => during.step_by(gap as usize).collect(),
        Arrivals::AtOnce(count) => vec![during.start; count as usize],
        Arrivals::Poisson(rate) => {
            let mut at = during.start as f64;
            let times = std::iter::repeat_with(|| {
                at -= (1.0 - rng.f64()).ln() * 1e3 / rate;
                at as Millis
            });
            times.take_while(|at| *at < during.end).collect()
        }
    }
}

/// The share of requests that each of the first `count` keys gets.
pub fn zipf_shares(count: u64, exponent: f64) -> Vec<f64> {
    let weights = (1..=count).map(|rank| (rank as f64).powf(-exponent));
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}

fn key_source(keys: &Keys, mut rng: Rng) -> Box<dyn FnMut() -> Key> {
    match keys.clone() {
        Keys::One(key) => Box::new(move || key),
        Keys::InTurn(range) => {
            let mut keys = range.cycle();
            Box::new(move || keys.next().expect("a key"))
        }
        Keys::Skewed { count, exponent } => {
            let mut bounds = zipf_shares(count, exponent);
            (1..bounds.len()).for_each(|rank| bounds[rank] += bounds[rank - 1]);
            Box::new(move || {
                let draw = rng.f64();
                (bounds.partition_point(|bound| *bound < draw) as Key).min(count - 1)
            })
        }
    }
}
