fn main() {
    println!("cargo::rustc-cfg=herdless_loom");
    println!("cargo::rerun-if-changed=build.rs");
    // See models/stacks.rs.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-link-arg-bins=-Wl,--wrap=mmap,--wrap=mprotect,--wrap=munmap");
    }
}
