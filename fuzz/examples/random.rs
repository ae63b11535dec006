//! Feeds a target random inputs. With no coverage and no sanitizer, it gets through several times
//! as many as the fuzzer does.
//!
//! `cargo run --release --example random -- TARGET INPUTS`

use std::error::Error;
use std::panic::catch_unwind;
use std::{env, fs};

use arbitrary::Unstructured;
use herdless_fuzz::{futures, model, snapshot, table};

const USAGE: &str = "usage: random model|table|futures|snapshot INPUTS";

fn main() -> Result<(), Box<dyn Error>> {
    let [_, target, inputs] = env::args().collect::<Vec<_>>().try_into().map_err(|_| USAGE)?;
    let run: fn(Unstructured) -> arbitrary::Result<()> = match target.as_str() {
        "model" => |mut input| input.arbitrary().map(model::run),
        "table" => |mut input| input.arbitrary().map(table::run),
        "futures" => |mut input| input.arbitrary().map(futures::run),
        "snapshot" => |mut input| input.arbitrary().map(snapshot::run),
        _ => return Err(USAGE.into()),
    };
    for seed in 0..inputs.parse().map_err(|_| USAGE)? {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut input = vec![0; rng.usize(64..=1024)];
        rng.fill(&mut input);
        let Ok(parsed) = catch_unwind(|| run(Unstructured::new(&input))) else {
            let path = env::temp_dir().join(format!("herdless-{target}-{seed}"));
            fs::write(&path, &input)?;
            return Err(
                format!("shrink it with: cargo fuzz tmin {target} {}", path.display()).into()
            );
        };
        parsed?;
    }
    println!("{target}: {inputs} inputs passed");
    Ok(())
}
