//! `get_or_load` after its first look at the key. It has no options, so all its call sites share
//! one copy of this code, and the usual miss is a single function.

use super::call::{Call, Target};
use super::fast::FastLoad;
use super::host::Core;
use super::key_call::AcceptedAbsence;
use super::options::LoadOptions;
use super::running::is_running;
use crate::engine::{LoadKey, Lookup};
use crate::runtime::park::Caller;
use crate::value::error::LoadError;
use crate::value::item::Item;

/// It is called once at most.
type PlainLoader<'l, V, E> = &'l mut dyn FnMut() -> Result<V, E>;

impl<K, V: Clone> Core<K, V> {
    #[inline(never)]
    pub fn load_absent<Q: LoadKey<K> + ?Sized, E: Send + Sync + 'static>(
        &self,
        hash: u32,
        key: &Q,
        load: PlainLoader<'_, V, E>,
    ) -> Result<V, LoadError<E>> {
        let mut fast = FastLoad::new(self, hash);
        if !fast.begin_inline(key) {
            return self.load_by_claim(Target::new(hash, key, true), load);
        }
        fast.run_inline(key, load)
    }

    #[cold]
    #[inline(never)]
    pub fn load_unsure<Q: LoadKey<K> + ?Sized, E: Send + Sync + 'static>(
        &self,
        hash: u32,
        key: &Q,
        load: PlainLoader<'_, V, E>,
    ) -> Result<V, LoadError<E>> {
        match self.engine.search(hash, key, |flight| !is_running(flight)) {
            Lookup::Hit(value) => Ok(value),
            Lookup::Absent => self.load_absent(hash, key, load),
            Lookup::Unsure => self.load_by_claim(Target::new(hash, key, false), load),
        }
    }

    #[inline(never)]
    fn load_by_claim<Q: LoadKey<K> + ?Sized, E: Send + Sync + 'static>(
        &self,
        target: Target<'_, Q>,
        load: PlainLoader<'_, V, E>,
    ) -> Result<V, LoadError<E>> {
        let call = Call::new(self, Caller::Thread, LoadOptions::new())
            .without_previous(AcceptedAbsence::None);
        call.get_or_load(target, |_| load().map(Item::new)).map(|served| served.value)
    }
}
