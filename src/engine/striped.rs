//! A collection that writers add to without waiting.

use crate::raw::reclaim::LazyArray;
use crate::runtime::sync::Mutex;

/// A writer takes whichever stripe is free, or a new one. A reader locks each in turn.
#[derive(Default)]
pub(super) struct Striped<T>(LazyArray<Mutex<T>>);

impl<T: Default> Striped<T> {
    pub fn with_any<R>(&self, add: impl FnOnce(&mut T) -> R) -> R {
        let mut index = 0;
        loop {
            if let Some(mut stripe) = self.0.get(index).try_lock() {
                return add(&mut stripe);
            }
            index += 1;
        }
    }

    pub fn for_each(&self, mut visit: impl FnMut(&mut T)) {
        self.0.iter().for_each(|stripe| visit(&mut stripe.lock()));
    }
}
