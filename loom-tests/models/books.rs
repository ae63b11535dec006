//! The budget and the listener: each value that leaves is booked and reported once.

use std::cell::RefCell;

use herdless::Item;
use herdless_shim::{as_thread, race};

use crate::Model;
use crate::fixture::{self, Cache, seconds};
use crate::token::Token;

const KEY: u32 = 0;
/// Has the hash of `KEY`.
const TWIN: u32 = 1;
const OTHER_KEYS: [u32; 2] = [100, 200];
const TRIED: u32 = 14;
const PINNED: u32 = 15;
const HEAVY: u32 = 16;

thread_local! {
    static STORED: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
    static REPORTED: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
struct Race {
    name: &'static str,
    capacity: u64,
    residents: &'static [u32],
    calls: [fn(&Cache); 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Counted,
    /// A weigher sends every write down the general path, instead of the fast ones.
    Weighted,
}

const RACES: [Race; 9] = [
    Race {
        name: "admit | admit, when full of one hash",
        capacity: 2,
        residents: &[KEY, TWIN],
        calls: [|cache| store(cache, TWIN + 1, 10), |cache| store(cache, TWIN + 2, 11)],
    },
    Race { name: "admit | admit, with room for one", capacity: 1, residents: &[], calls: ADMIT },
    Race { name: "admit | admit, with room for both", capacity: 2, residents: &[], calls: ADMIT },
    Race { name: "admit | admit, when full", capacity: 2, residents: &[KEY, TWIN], calls: ADMIT },
    Race { name: "admit | try_insert", capacity: 2, residents: &[KEY], calls: [ADMIT[0], attempt] },
    Race {
        name: "overwrite | admit",
        capacity: 1,
        residents: &[KEY],
        calls: [overwrite, ADMIT[0]],
    },
    Race {
        name: "overwrite | invalidate",
        capacity: 1,
        residents: &[KEY],
        calls: [overwrite, invalidate],
    },
    // Only a cache that has just evicted takes the short path to its next victim.
    Race {
        name: "overwrite | admit, after an eviction",
        capacity: 1,
        residents: &[TWIN, KEY],
        calls: [overwrite, ADMIT[0]],
    },
    Race {
        name: "admit | invalidate, when a twin lies before the victim",
        capacity: 2,
        residents: &[KEY, 300, 400, TWIN],
        calls: [ADMIT[0], invalidate],
    },
];

/// Too long to explore without a bound.
const LONG_RACES: [Race; 2] = [
    Race {
        name: "invalidate and admit a twin | admit",
        capacity: 1,
        residents: &[KEY],
        calls: [replace_with_twin, ADMIT[0]],
    },
    PIN,
];

/// Enough entries for each thread to have a hand of its own.
const MANY: &[u32] = &[300, 400, 500, 600, 700, 800];

const fn with_two_hands(name: &'static str, calls: [fn(&Cache); 2]) -> Race {
    Race { name, capacity: MANY.len() as u64, residents: MANY, calls }
}

const HAND_RACES: [Race; 5] = [
    with_two_hands("admit | admit, with two hands", ADMIT),
    with_two_hands("admit | try_insert, with two hands", [ADMIT[0], attempt]),
    with_two_hands("admit | purge", [ADMIT[0], purge]),
    Race {
        name: "admit | try_insert, as the table grows",
        capacity: 8,
        residents: &[300, 400, 500, 600],
        calls: [ADMIT[0], attempt],
    },
    Race {
        name: "admit | grow by claims, after an eviction",
        capacity: 2,
        residents: &[300, 400, 500],
        calls: [ADMIT[0], overfill_the_table],
    },
];

/// A value that takes the whole capacity needs the nodes that the other hand holds.
const HEAVY_RACES: [Race; 2] = [
    with_two_hands("admit a heavy value | admit", [|cache| store(cache, KEY, HEAVY), ADMIT[0]]),
    with_two_hands(
        "admit a heavy value | admit another",
        [|cache| store(cache, KEY, HEAVY), |cache| store(cache, OTHER_KEYS[0], HEAVY)],
    ),
];

const PIN: Race =
    Race { name: "pin | admit", capacity: 1, residents: &[KEY], calls: [pin, ADMIT[0]] };

const ADMIT: [fn(&Cache); 2] =
    [|cache| store(cache, OTHER_KEYS[0], 10), |cache| store(cache, OTHER_KEYS[1], 11)];

pub fn models() -> Vec<Model> {
    let model = |race: Race, setup| {
        let suffix = match setup {
            Setup::Counted => "",
            Setup::Weighted => ", weighted",
        };
        Model::showing(format!("books{suffix}: {}", race.name), [()], move || run(race, setup))
    };
    let in_both = |race| [model(race, Setup::Counted), model(race, Setup::Weighted)];
    let long = LONG_RACES.into_iter().flat_map(in_both).map(|model| model.bounded(3));
    let hands = HAND_RACES.into_iter().flat_map(in_both).map(|model| model.bounded(2));
    let heavy = HEAVY_RACES.map(|race| model(race, Setup::Weighted).bounded(2));
    // Two admissions share no lock until their turns, which leaves too many orders to try.
    let bound = |model: Model| match model.name.matches("admit").count()
        + model.name.matches("try_").count()
    {
        2.. => model.bounded(3),
        _ => model,
    };
    RACES.into_iter().flat_map(in_both).map(bound).chain(long).chain(hands).chain(heavy).collect()
}

fn store(cache: &Cache, key: u32, value: u32) {
    STORED.with_borrow_mut(|stored| stored.push(value));
    fixture::insert(cache, key, value);
}

fn overwrite(cache: &Cache) {
    store(cache, KEY, 12);
}

fn pin(cache: &Cache) {
    STORED.with_borrow_mut(|stored| stored.push(PINNED));
    cache.insert_item(Token::new(KEY), Item::new(Token::new(PINNED)).pinned());
}

fn invalidate(cache: &Cache) {
    cache.invalidate(&Token::new(KEY));
}

fn purge(cache: &Cache) {
    MANY[1..].iter().for_each(|&key| _ = cache.invalidate(&Token::new(key)));
    cache.maintain();
}

/// Placeholders take slots and no capacity, so the table grows though the cache is full.
fn overfill_the_table(cache: &Cache) {
    drop([600, 700, 800, 900, 1000, 1100].map(|key| cache.claim(&Token::new(key))));
}

fn replace_with_twin(cache: &Cache) {
    invalidate(cache);
    store(cache, TWIN, 13);
}

fn attempt(cache: &Cache) {
    if cache.try_insert(Token::new(OTHER_KEYS[1]), Token::new(TRIED)).is_ok() {
        STORED.with_borrow_mut(|stored| stored.push(TRIED));
    }
}

fn run(Race { name, capacity, residents, calls }: Race, setup: Setup) -> Option<()> {
    let report = |_: &Token, value: &Token, _| REPORTED.with_borrow_mut(|r| r.push(value.label()));
    let weight = match setup {
        Setup::Counted => 1,
        Setup::Weighted => 3,
    };
    let builder = fixture::builder(capacity * u64::from(weight)).removal_listener(report);
    let weigh = move |_: &Token, value: &Token| match value.label() {
        HEAVY => weight * capacity as u32,
        _ => weight,
    };
    let builder = if weight > 1 { builder.weigher(weigh) } else { builder };
    let (cache, _) = fixture::warm(builder.ttl(seconds(10)), 2);
    STORED.take();
    REPORTED.take();
    // Each thread adds some, so that it has its hand already.
    for (index, &key) in residents.iter().enumerate() {
        as_thread(index % 2, || store(&cache, key, key));
    }
    race(2, |thread| calls[thread](&cache))?;

    let (mut stored, mut accounted) = (STORED.take(), REPORTED.take());
    let all_fit = (stored.len() as u64 <= capacity) && !stored.contains(&HEAVY);
    assert!(!all_fit || accounted.is_empty(), "an eviction while the contents fit");
    assert!(!accounted.contains(&PINNED), "a pinned value was evicted");
    assert!(cache.weight() <= cache.capacity(), "over capacity at rest");
    if residents.len() as u64 == capacity && name.contains("try_insert") {
        assert_eq!(cache.len() as u64, capacity, "it evicted and then gave up");
    }
    cache.check_invariants(|_, value| accounted.extend(value.map(Token::label)));
    stored.sort_unstable();
    accounted.sort_unstable();
    assert_eq!(stored, accounted, "each value is still there, or was reported once");
    Some(())
}
