//! Names on the server. A user's text only ever reaches one through a hash.

use sha2::{Digest, Sha256};

const LABEL_LENGTH: usize = 64;

/// The name of a key's value and lease.
pub(super) fn entry(namespace: &str, key: &[u8]) -> String {
    name("entry", namespace, key)
}

/// The channel of a namespace's invalidation notices.
pub(super) fn channel(namespace: &str) -> String {
    name("channel", namespace, b"")
}

/// The name of a tag's generation.
pub(super) fn tag(namespace: &str, tag: &str) -> String {
    name("tag", namespace, tag.as_bytes())
}

/// The names of a namespace's generations. All but the first are for a Cluster.
pub(super) fn generations(namespace: &str) -> [String; 8] {
    [&[][..], &[1], &[2], &[3], &[4], &[5], &[6], &[7]].map(|copy| name("all", namespace, copy))
}

/// The name of a namespace's tag log.
pub(super) fn log(namespace: &str) -> String {
    name("log", namespace, b"")
}

/// The name of a named lock.
pub(super) fn lock(lock: &str) -> String {
    name("lock", lock, b"")
}

/// The label is for operators and access rules; the kind and the digest tell names apart. The braces
/// are a Redis Cluster hash tag, which keeps a value and its lease on one node.
fn name(kind: &str, scope: &str, key: &[u8]) -> String {
    let digest = Sha256::new()
        .chain_update((scope.len() as u64).to_be_bytes())
        .chain_update(scope)
        .chain_update(key)
        .finalize();
    let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let label: String =
        scope.chars().map(|c| if plain(c) { c } else { '_' }).take(LABEL_LENGTH).collect();
    format!("herdless:{label}:{kind}:{{{digest:x}}}")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_stored_form_does_not_change() {
        // printf '\0\0\0\0\0\0\0\5users\243ada' | sha256sum
        assert_eq!(
            entry("users", b"\xa3ada"),
            "herdless:users:entry:{2a186619611a3de3a0a136e2700ea597cb047c972b4dbfd7b686859eed71efef}"
        );
    }

    #[test]
    fn names_are_distinct_short_and_plain() {
        let long = "é".repeat(400);
        let longer = format!("{long}x");
        let texts = ["", "a", "ab", "b", "a b", "a_b", "a\r\nb", "{a}", &long, &longer];
        let mut names = Vec::new();
        for scope in texts {
            names.extend([lock(scope), channel(scope), log(scope)]);
            names.extend(generations(scope));
            names.extend(texts.map(|text| tag(scope, text)));
            names.extend(texts.map(|key| entry(scope, key.as_bytes())));
        }
        assert_eq!(names.iter().collect::<HashSet<_>>().len(), names.len());
        for name in names {
            assert!(name.len() <= 200 && name.bytes().all(|b| b.is_ascii_graphic()));
            assert_eq!(name.matches(['{', '}']).count(), 2);
        }
    }
}
