#![no_main]

use herdless_fuzz::{Script, futures};

libfuzzer_sys::fuzz_target!(|script: Script<futures::Setup, futures::Step>| futures::run(script));
