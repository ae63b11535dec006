#![no_main]

use herdless_fuzz::{Script, table};

libfuzzer_sys::fuzz_target!(|script: Script<table::Setup, table::Step>| table::run(script));
