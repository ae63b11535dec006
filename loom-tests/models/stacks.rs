//! Reuses the stacks of loom's threads.
//!
//! Loom maps, guards and unmaps a stack for each thread of each execution, which takes a third of
//! a model's time, and it has no setting for that. So `build.rs` has the linker send those three
//! calls here.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use libc::off_t;

#[derive(Clone, Copy)]
struct Stack {
    start: *mut c_void,
    len: usize,
    is_free: bool,
    is_guarded: bool,
}

thread_local! {
    static STACKS: [Cell<Option<Stack>>; 8] = const { [const { Cell::new(None) }; 8] };
}

/// Changes the first of this thread's stacks that is `wanted`, and returns it as it was.
fn change(wanted: impl Fn(&Stack) -> bool, to: impl Fn(Stack) -> Stack) -> Option<Stack> {
    STACKS.with(|stacks| {
        let slot = stacks.iter().find(|slot| slot.get().as_ref().is_some_and(&wanted))?;
        slot.replace(slot.get().map(to))
    })
}

unsafe extern "C" {
    fn __real_mmap(_: *mut c_void, _: usize, _: c_int, _: c_int, _: c_int, _: off_t)
    -> *mut c_void;
    fn __real_mprotect(_: *mut c_void, _: usize, _: c_int) -> c_int;
    fn __real_munmap(_: *mut c_void, _: usize) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_mmap(
    hint: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> *mut c_void {
    // The standard library's stacks for signals have this flag too, but are mapped outside a model.
    let is_stack = flags & libc::MAP_STACK != 0 && herdless_shim::is_exploring();
    let fits = |stack: &Stack| is_stack && stack.is_free && stack.len == len;
    if let Some(stack) = change(fits, |stack| Stack { is_free: false, ..stack }) {
        return stack.start;
    }
    // SAFETY: the caller's own call.
    let start = unsafe { __real_mmap(hint, len, access, flags, file, offset) };
    if is_stack && start != libc::MAP_FAILED {
        let stack = Some(Stack { start, len, is_free: false, is_guarded: false });
        STACKS.with(|stacks| stacks.iter().find(|it| it.get().is_none()).map(|it| it.set(stack)));
    }
    start
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_mprotect(start: *mut c_void, len: usize, access: c_int) -> c_int {
    let is_guard = |stack: &Stack| stack.start == start && access == libc::PROT_NONE;
    match change(is_guard, |stack| Stack { is_guarded: true, ..stack }) {
        Some(Stack { is_guarded: true, .. }) => 0,
        // SAFETY: the caller's own call.
        _ => unsafe { __real_mprotect(start, len, access) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_munmap(start: *mut c_void, len: usize) -> c_int {
    match change(|stack| stack.start == start, |stack| Stack { is_free: true, ..stack }) {
        Some(_) => 0,
        // SAFETY: the caller's own call.
        None => unsafe { __real_munmap(start, len) },
    }
}
