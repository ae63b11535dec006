#![no_main]

use herdless_fuzz::{Script, model};

libfuzzer_sys::fuzz_target!(|script: Script<model::Setup, model::Step>| model::run(script));
