//! herdless's speed targets, and the higher stretch goals, as multiples of quick_cache's speed.

/// A workload's title, then its target and its stretch goal, each on one thread and on two.
type Line = (&'static str, [f64; 2], [Option<f64>; 2]);

const TARGETS: [Line; 14] = [
    ("hit, u64", [1.1, 2.0], [Some(1.3), Some(2.5)]),
    ("hit, text", [0.95, 1.15], [Some(1.05), Some(1.3)]),
    ("serve, u64", [0.9, 1.5], [Some(1.1), Some(2.0)]),
    ("serve, text", [0.95, 1.25], [Some(1.15), Some(1.6)]),
    ("miss, u64", [1.0, 1.8], [Some(1.3), Some(2.8)]),
    ("miss, u64, async", [0.8, 1.4], [Some(1.3), Some(2.8)]),
    ("miss, text", [1.0, 1.6], [Some(1.25), Some(2.3)]),
    ("small, u64", [0.7, 1.3], [Some(1.0), Some(2.0)]),
    ("crowd, u64", [1.0, 1.8], [Some(1.3), Some(2.5)]),
    ("read", [0.95, 1.8], [Some(1.25), Some(2.0)]),
    ("hot-key", [1.07, 3.0], [None, Some(4.0)]),
    ("mixed", [0.8, 1.2], [None, Some(2.0)]),
    ("overwrite", [0.85, 1.25], [Some(1.1), Some(1.6)]),
    ("churn", [0.7, 1.3], [None, Some(2.0)]),
];

/// The target and the stretch goal of a row, where it has them.
fn of(row: &str) -> [Option<f64>; 2] {
    let Some((title, threads)) = row.rsplit_once(", ") else {
        return [None; 2];
    };
    let line = TARGETS.iter().find(|(name, ..)| *name == title);
    let index = ["1 thread", "2 threads"].iter().position(|label| *label == threads);
    line.zip(index)
        .map_or([None; 2], |((_, target, goal), index)| [Some(target[index]), goal[index]])
}

/// The cells of the target and stretch goal columns for a row in which herdless reached `ratio`.
pub fn cells(row: &str, ratio: f64) -> [String; 2] {
    of(row).map(|bound| match bound {
        Some(bound) if ratio >= bound => format!("{bound:.2} met"),
        Some(bound) => format!("{bound:.2} missed"),
        None => String::new(),
    })
}
