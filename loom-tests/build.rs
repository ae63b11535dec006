fn main() {
    println!("cargo::rustc-cfg=herdless_loom");
    println!("cargo::rerun-if-changed=build.rs");
}
