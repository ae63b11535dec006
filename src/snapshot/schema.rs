//! Names a snapshot's types, so that it is not read as others that happen to decode.

use std::any::type_name;

/// These are stored as what they point to.
const POINTERS: [&str; 3] = ["Arc", "Box", "Rc"];

pub(super) fn of<K, KeyCodec, V, ValueCodec>() -> String {
    let names =
        [type_name::<K>(), type_name::<KeyCodec>(), type_name::<V>(), type_name::<ValueCodec>()];
    let [key, key_codec, value, value_codec] = names.map(plain_name);
    format!("{key} as {key_codec} => {value} as {value_codec}")
}

/// Leaves out paths, spaces and pointers, which change with the compiler or with refactoring.
fn plain_name(full_name: &str) -> String {
    let (mut name, mut is_shown) = (String::new(), Vec::new());
    for part in full_name.split_inclusive(|it: char| !(it.is_alphanumeric() || "_:".contains(it))) {
        let part = part.rsplit("::").next().unwrap_or(part).trim_end();
        if let Some(generic) = part.strip_suffix('<') {
            is_shown.push(!POINTERS.contains(&generic));
            name += if POINTERS.contains(&generic) { "" } else { part };
        } else if let Some(last) = part.strip_suffix('>') {
            name += if is_shown.pop() == Some(false) { last } else { part };
        } else {
            name += part;
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use super::*;
    use crate::codec::MessagePack;

    struct Product;

    /// Stored snapshots depend on these names.
    #[test]
    fn names_have_no_paths_spaces_or_pointers() {
        type Value = Option<Arc<BTreeMap<Box<str>, Vec<Arc<Product>>>>>;
        assert_eq!(
            of::<(u64, [String; 2]), MessagePack, Value, MessagePack>(),
            "(u64,[String;2]) as MessagePack => Option<BTreeMap<str,Vec<Product>>> as MessagePack"
        );
    }
}
