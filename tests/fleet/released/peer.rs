//! A replica steered by lines. `.ci/fleet` builds it against the first release's source.

use std::io::stdin;
use std::time::Duration;
use std::{env, process};

use herdless::remote::Fleet;
use herdless::{Cache, Item, LoadOptions};

fn main() -> anyhow::Result<()> {
    let (url, long) = (env::args().nth(1).unwrap_or_default(), Duration::from_secs(600));
    let fleet = Fleet::builder().timeout(Duration::from_secs(5)).lease(long).open(&url)?;
    let cache: Cache<String, String> = Cache::builder(1000).ttl(long).build()?;
    fleet.share(&cache, "test")?;
    let hear = || stdin().lines().next().and_then(Result::ok).unwrap_or_else(|| process::exit(0));
    let load = |key: &str, value: &str| {
        let served = cache.get_or_load_with(key, LoadOptions::new(), |_| {
            let mut value = value.to_owned();
            if value == "?" {
                println!("peer says loading");
                value = hear();
            }
            anyhow::Ok(Item::new(value).tag("released"))
        });
        served.map_or_else(|error| error.to_string(), |served| served.value)
    };
    let mut locks = Vec::new();
    loop {
        let reply = match hear().split(' ').collect::<Vec<_>>()[..] {
            ["load", key, value] => load(key, value),
            ["get", key] => cache.get(key).unwrap_or("none".into()),
            ["invalidate", key] => format!("{:?}", cache.invalidate_everywhere(key)),
            ["lock", name] => {
                locks.extend(fleet.lock(name, long, Duration::ZERO)?);
                locks.len().to_string()
            }
            ["faults"] => {
                (cache.fleet_stats().unreadable + cache.fleet_stats().fallbacks).to_string()
            }
            _ => anyhow::bail!("unknown command"),
        };
        println!("peer says {reply}");
    }
}
