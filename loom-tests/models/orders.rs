//! The sequential orders that a race is compared with.

/// Every interleaving of threads with so many steps each, as `(thread, step)`.
pub fn interleavings(steps: &[usize]) -> Vec<Vec<(usize, usize)>> {
    let mut orders = Vec::new();
    for last in (0..steps.len()).filter(|&thread| steps[thread] > 0) {
        let mut before = steps.to_vec();
        before[last] -= 1;
        for mut order in interleavings(&before) {
            order.push((last, before[last]));
            orders.push(order);
        }
    }
    if orders.is_empty() { vec![Vec::new()] } else { orders }
}
