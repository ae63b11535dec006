# Sourced, from the project's root, by the scripts that rebuild the standard library.

# If the toolchain lacks that library's source, this installs conda-forge's build of the same version
# under target/ where there is micromamba, and rustup's rust-src elsewhere.
need_rust_src() {
    [[ ! -d $(rustc --print sysroot)/lib/rustlib/src/rust/library ]] || return 0
    if ! command -v micromamba >/dev/null; then
        rustup component add rust-src
        return
    fi
    local version prefix
    version=$(rustc --version | cut -d ' ' -f 2)
    prefix=$PWD/target/rust-$version
    [[ -x $prefix/bin/rustc ]] ||
        micromamba create -q -y -p "$prefix" -c conda-forge "rust=$version" "rust-src=$version"
    PATH=$prefix/bin:$PATH
}
