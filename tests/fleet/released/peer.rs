//! A replica steered by lines. `.ci/fleet` builds it against each release's source, and the tests
//! run it as today's.
#![allow(dead_code, reason = "each of those builds leaves a part unused")]

use std::io::stdin;
use std::time::{Duration, SystemTime};
use std::{env, process};

use herdless::remote::Fleet;
use herdless::{Cache, Item, LoadOptions};

/// Stands in for the calls that the first release lacks. A type's own methods go first.
trait Lacking {
    fn invalidate_tag_everywhere(&self, _: &str) {}
    fn invalidate_all_everywhere(&self) {}
    fn insert_everywhere(&self, _: String, _: Item<String>) {}
}

impl Lacking for Cache<String, String> {}

fn main() -> anyhow::Result<()> {
    serve(&[&env::args().nth(1).unwrap_or_default()])
}

/// Takes the URL, and optionally the timeout and the local TTL in milliseconds.
pub fn serve(arguments: &[&str]) -> anyhow::Result<()> {
    let long = Duration::from_secs(600);
    let mut fleet = Fleet::builder().timeout(Duration::from_secs(5)).lease(long);
    if let [_, timeout, local_ttl] = arguments {
        let [timeout, local_ttl] =
            [timeout.parse()?, local_ttl.parse()?].map(Duration::from_millis);
        fleet = fleet.timeout(timeout).lease(timeout * 2).local_ttl(local_ttl);
    }
    let fleet = fleet.open(arguments[0])?;
    let cache: Cache<String, String> = Cache::builder(1000).ttl(long).build()?;
    fleet.share(&cache, "test")?;
    let hear = || stdin().lines().next().and_then(Result::ok).unwrap_or_else(|| process::exit(0));
    let item = |value: &str, tags: &[&str]| {
        tags.iter().fold(Item::new(value.to_owned()).tag("released"), |item, &tag| item.tag(tag))
    };
    let load = |key: &str, value: &str, tags: &[&str]| {
        let served = cache.get_or_load_with(key, LoadOptions::new(), |_| {
            let mut value = value.to_owned();
            if value == "?" {
                println!("peer says loading");
                value = hear();
            }
            anyhow::Ok(item(&value, tags))
        });
        served.map_or_else(|error| error.to_string(), |served| served.value)
    };
    let mut locks = Vec::new();
    loop {
        let reply = match hear().split(' ').collect::<Vec<_>>()[..] {
            ["load", key, value, ref tags @ ..] => load(key, value, tags),
            ["get", key] => cache.get(key).unwrap_or("none".into()),
            ["invalidate", key] => format!("{:?}", cache.invalidate_everywhere(key)),
            ["tag", tag] => format!("{:?}", cache.invalidate_tag_everywhere(tag)),
            ["all"] => format!("{:?}", cache.invalidate_all_everywhere()),
            ["write", key, value, ref tags @ ..] => {
                format!("{:?}", cache.insert_everywhere(key.into(), item(value, tags)))
            }
            ["plain", "invalidate", key] => format!("{:?}", cache.invalidate(key)),
            ["plain", "tag", tag] => format!("{:?}", cache.invalidate_tag(tag)),
            ["plain", "all"] => format!("{:?}", cache.invalidate_all()),
            ["plain", "mark", key] => format!("{:?}", cache.mark_stale(key)),
            ["capacity", capacity] => format!("{:?}", cache.set_capacity(capacity.parse()?)),
            ["lock", name] => {
                locks.extend(fleet.lock(name, long, Duration::ZERO)?);
                locks.len().to_string()
            }
            ["faults"] => {
                (cache.fleet_stats().unreadable + cache.fleet_stats().fallbacks).to_string()
            }
            ["stats"] => format!("{:?}", cache.fleet_stats()),
            ["time"] => SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64().to_string(),
            _ => anyhow::bail!("unknown command"),
        };
        println!("peer says {reply}");
    }
}
