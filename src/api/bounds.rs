//! What must not compile. Each case is one line away from a program that does, so that it
//! fails for the right reason.

/// The first program compiles, and none of the others.
macro_rules! cases {
    ($(#[doc = $why:literal])* $name:ident: $setup:literal, good: $good:literal, $(bad: $bad:literal,)+) => {
        $(#[doc = $why])*
        #[doc = concat!("```no_run\n", $setup, "\n", $good, "\n```")]
        $(#[doc = concat!("```compile_fail\n", $setup, "\n", $bad, "\n```")])+
        mod $name {}
    };
}

cases! {
    /// Any thread may read or drop a key or value, the upkeep thread included.
    keys_and_values: "
        use std::{cell::Cell, marker::PhantomData, sync::MutexGuard};
        type NotSend = PhantomData<MutexGuard<'static, u8>>;
        type NotSync = PhantomData<Cell<u8>>;",
    good: "herdless::Cache::<PhantomData<u8>, PhantomData<u8>>::new(1);",
    bad: "herdless::Cache::<NotSend, PhantomData<u8>>::new(1);",
    bad: "herdless::Cache::<NotSync, PhantomData<u8>>::new(1);",
    bad: "herdless::Cache::<PhantomData<u8>, NotSend>::new(1);",
    bad: "herdless::Cache::<PhantomData<u8>, NotSync>::new(1);",
}

cases! {
    /// The upkeep thread may still hold a value when its borrow has ended.
    borrowed_values: "let local = 1;",
    good: "herdless::Cache::new(1).insert(1, &1);",
    bad: "herdless::Cache::new(1).insert(1, &local);",
}

cases! {
    /// A shorter lifetime would let a borrowed value in through a second handle or a lease.
    invariance: "use herdless::{Cache, Lease};",
    good: "fn same<'a>(c: Cache<&'a u8, &'a u8>) -> Cache<&'a u8, &'a u8> { c }
           fn also<'a>(l: Lease<u8, &'a u8>) -> Lease<u8, &'a u8> { l }",
    bad: "fn shorter<'a>(c: Cache<&'static u8, &'a u8>) -> Cache<&'a u8, &'a u8> { c }",
    bad: "fn shorter<'a>(c: Cache<&'a u8, &'static u8>) -> Cache<&'a u8, &'a u8> { c }",
    bad: "fn shorter<'a>(l: Lease<u8, &'static u8>) -> Lease<u8, &'a u8> { l }",
}

cases! {
    /// Clones share the hasher, and a pin belongs to its thread.
    handles: "
        use herdless::{Cache, Lease, Pinned, Waiter};
        fn send<T: Send>() {}
        fn sync<T: Sync>() {}",
    good: "send::<(Cache<u8, u8, u8>, Lease<u8, u8>, Waiter<u8>)>();
           sync::<Cache<u8, u8, u8>>();
           let _: Option<Pinned<u8, u8>> = None;",
    bad: "send::<Cache<u8, u8, std::cell::Cell<u8>>>();",
    bad: "send::<Pinned<u8, u8>>();",
    bad: "sync::<Pinned<u8, u8>>();",
}

cases! {
    /// A reference ends with its pin, and a pin with its cache.
    references: "
        let cache = herdless::Cache::<u8, String>::new(1);
        let view = cache.pin();
        let value = view.get(&1);",
    good: "drop(value); drop(view); cache.read(&1, |value| value.len()); drop(cache);
           let other = herdless::Cache::<u8, String>::new(1);
           let _outlives_its_cache = other.pin();
           drop(other);",
    bad: "drop(view); drop(value);",
    bad: "drop(cache); drop(value);",
    bad: "cache.read(&1, |value| value.as_str());",
}

cases! {
    /// Nor may a reference leave the closure of a write.
    closures: "
        let cache = herdless::Cache::<u8, String>::new(1);
        let mut kept = None;",
    good: "cache.update(1, |value| { kept = value.cloned(); herdless::Update::Keep });",
    bad: "cache.update(1, |value| { kept = value; herdless::Update::Keep });",
}

cases! {
    /// A key that could not be stored is refused, with a message that says what to write.
    key_forms: "
        let cache = herdless::Cache::<std::sync::Arc<str>, u8>::new(1);
        let load = || Ok::<_, ()>(1);",
    good: "cache.entry(\"ann\").get_or_load(load);",
    bad: "cache.get_or_load(\"ann\", load);",
    bad: "cache.entry(String::new()).get_or_load(load);",
}

cases! {
    /// Waiters on other threads share an error, and a future is `Send` only if its loader is.
    loads: "
        use std::{rc::Rc, sync::Arc};
        fn send(_: impl Send) {}
        let cache = herdless::Cache::<u8, u8>::new(1);
        let (rc, arc) = (Rc::new(1), Arc::new(1));",
    good: "send(cache.get_or_load_async(&1, || async { Ok::<_, ()>(*arc) }));
           cache.get_or_load(&1, || Err(Arc::new(*rc)));",
    bad: "send(cache.get_or_load_async(&1, || async { Ok::<_, ()>(*rc) }));",
    bad: "cache.get_or_load(&1, || Err(Rc::new(*rc)));",
}
