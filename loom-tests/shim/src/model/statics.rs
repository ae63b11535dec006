//! Statics and thread-locals that start anew in each execution.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::ops::Deref;
use std::rc::Rc;

use super::control::current_thread;

/// The address of a declaration, and for a thread-local its thread.
type Name = (usize, Option<usize>);

thread_local! {
    static VALUES: RefCell<Vec<(Name, Rc<dyn Any>)>> = const { RefCell::new(Vec::new()) };
}

fn value<T: 'static>(init: &fn() -> T, thread: Option<usize>) -> &T {
    let name = (std::ptr::from_ref(init).addr(), thread);
    let known = VALUES.with_borrow(|values| values.iter().find(|(its, _)| *its == name).cloned());
    let (_, value) = known.unwrap_or_else(|| {
        let new = (name, Rc::new(init()) as Rc<dyn Any>);
        VALUES.with_borrow_mut(|values| values.push(new.clone()));
        new
    });
    // SAFETY: `VALUES` keeps it until the model has returned.
    unsafe { &*Rc::as_ptr(&value) }.downcast_ref().expect("one type to a declaration")
}

/// Newest first, since a value may use the ones that its initialiser did.
pub(super) fn drop_all() {
    while let Some(value) = VALUES.with_borrow_mut(Vec::pop) {
        drop(value);
    }
}

/// Newest first, until their destructors have made no more.
pub(super) fn drop_locals(thread: usize) {
    let newest = |values: &mut Vec<(Name, _)>| {
        let index = values.iter().rposition(|((_, owner), _)| *owner == Some(thread))?;
        Some(values.remove(index))
    };
    while let Some(value) = VALUES.with_borrow_mut(newest) {
        drop(value);
    }
}

pub struct LazyLock<T>(fn() -> T);

impl<T> LazyLock<T> {
    pub const fn new(init: fn() -> T) -> Self {
        Self(init)
    }
}

impl<T: 'static> Deref for LazyLock<T> {
    type Target = T;

    fn deref(&self) -> &T {
        value(&self.0, None)
    }
}

pub struct LocalKey<T>(pub fn() -> T);

impl<T: 'static> LocalKey<T> {
    pub fn with<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(value(&self.0, Some(current_thread())))
    }

    pub fn try_with<R>(&self, look: impl FnOnce(&T) -> R) -> Result<R, Infallible> {
        Ok(self.with(look))
    }
}

impl<T: Copy + 'static> LocalKey<Cell<T>> {
    pub fn get(&self) -> T {
        self.with(Cell::get)
    }

    pub fn set(&self, value: T) {
        self.with(|cell| cell.set(value));
    }
}

#[macro_export]
macro_rules! modelled_thread_local {
    ($($(#[$attribute:meta])* $visibility:vis static $name:ident: $type:ty = $init:expr;)*) => {$(
        $(#[$attribute])*
        $visibility static $name: $crate::sync::LocalKey<$type> = $crate::sync::LocalKey(|| $init);
    )*};
}
