#![no_main]

use herdless_fuzz::{Script, snapshot};

libfuzzer_sys::fuzz_target!(|script: Script<snapshot::Setup, snapshot::Step>| snapshot::run(
    script
));
