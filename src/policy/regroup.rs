//! Dealing the entries of some policies out to another number of them.

use super::node::Node;
use super::{Access, Policy, Residents};

/// An entry between two policies.
struct Migrant {
    node: Node,
    in_main: bool,
    /// How far back it was in its queue, from 0 to 1.
    position: f32,
    /// Eras since its last use. Each policy counts its own.
    idle: u16,
}

/// Moves every handle to the policy whose index is its hash modulo `groups`, a power of two.
/// Entries keep their queue, their order and their hits. Ghosts are forgotten.
pub(crate) fn regroup(policies: &mut [&mut Policy], groups: usize, residents: &mut impl Residents) {
    let (era, share) = (policies[0].era, policies[0].adaptive.target_share());
    let (mut migrants, mut set_aside) = (Vec::new(), Vec::new());
    for policy in policies.iter_mut() {
        let empty = if policy.recency.is_some() { Policy::recency() } else { Policy::adaptive() };
        let mut old = std::mem::replace(*policy, Policy { era, ..empty });
        set_aside.extend(old.set_aside);
        let [mut probation, main] = old.adaptive.into_queues();
        probation.extend(std::iter::from_fn(|| old.recency.as_mut()?.pop()).map(Node::new));
        for (nodes, in_main) in [(probation, false), (main, true)] {
            for (index, &node) in nodes.iter().enumerate() {
                let Some(entry) = residents.find(node.handle()) else { continue };
                let access = residents.access(entry);
                let (idle, stay) = (access.idle(old.era), node.stay(old.era));
                residents.set_access(entry, Access::new(era.back(idle)).with_count(access.count()));
                let node = if in_main { node } else { node.with_stamp(era.back(stay).number()) };
                let position = index as f32 / nodes.len() as f32;
                migrants.push(Migrant { node, in_main, position, idle });
            }
        }
    }

    migrants.sort_by(|a, b| a.position.total_cmp(&b.position));
    for Migrant { node, in_main, idle, .. } in migrants {
        let policy = &mut policies[node.hash as usize % groups];
        match &mut policy.recency {
            Some(recency) => recency.push(node.handle(), idle),
            None => policy.adaptive.adopt(node, in_main),
        }
    }
    for handle in set_aside {
        policies[handle.hash as usize % groups].set_aside(handle);
    }
    for policy in &mut policies[..groups] {
        policy.adaptive.set_target_share(share);
    }
}
