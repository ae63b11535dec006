//! Which server has a name: rendezvous hashing, with every function spelt out.
//!
//! This is what the `memcache` crate computes with Rust 1.95's `DefaultHasher` on a 64-bit
//! little-endian machine. That hasher may change with any release, and this must never change.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

pub(super) fn hash(text: &str) -> u64 {
    let mut hasher = SipHasher13::new_with_keys(0, 0);
    hasher.write(&(text.len() as u64).to_le_bytes());
    hasher.write(text.as_bytes());
    hasher.finish()
}

/// The index of the server for `name`, given the [`hash`] of each one's `host:port`.
pub(super) fn choose(name: &str, servers: impl Iterator<Item = u64>) -> usize {
    let name = hash(name);
    // SplitMix64's finalizer.
    let score = |server: u64| {
        let rounds = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
        rounds
            .iter()
            .fold(name ^ server, |x, &(shift, factor)| (x ^ x >> shift).wrapping_mul(factor))
    };
    servers.enumerate().max_by_key(|&(_, server)| score(server)).map_or(0, |(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_placement_does_not_change() {
        let servers = ["a.example:11211", "b.example:11211", "10.0.0.3:11212"].map(hash);
        let place = |key| choose(&format!("herdless:{key}"), servers.into_iter()).to_string();
        // As the `memcache` crate placed them under Rust 1.95.
        assert_eq!(
            (0..40).map(place).collect::<String>(),
            "1020002201102212100120222011120122020100"
        );
    }
}
