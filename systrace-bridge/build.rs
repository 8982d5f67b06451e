//! The bridge's thread and exit handler must outlive a runtime that closes the library.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
