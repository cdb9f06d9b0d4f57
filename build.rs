//! Lists the files that are compiled into `lever`, and keeps libcap-ng out of its link.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    leave_out_libcap_ng()?;
    let mut scenarios = Vec::new();
    for area in watched("scenarios")?.iter().filter(|area| area.is_dir()) {
        scenarios.extend(children(area)?);
    }
    embed("scenarios.rs", scenarios, &["yaml"])?;
    // The results that are bundled with this release.
    embed("shipped.rs", watched("golden/results")?, &["json"])?;

    let (mut source, mut pending) = (
        vec!["Cargo.toml".into(), "Cargo.lock".into(), "build.rs".into()],
        watched("src")?,
    );
    while let Some(path) = pending.pop() {
        pending.extend(children(&path)?);
        source.push(path);
    }
    embed(
        "source.rs",
        source,
        &["toml", "lock", "rs", "sh", "yaml", "css", "html", "asc"],
    )
}

/// The `virtiofsd` crate asks the linker for libcap-ng, for code that Lever never calls. An empty archive
/// of that name spares users from installing the library. A call to it would fail the link.
fn leave_out_libcap_ng() -> io::Result<()> {
    println!("cargo::rustc-link-search=native={}", out_dir()?.display());
    fs::write(out_dir()?.join("libcap-ng.a"), "!<arch>\n")
}

fn out_dir() -> io::Result<PathBuf> {
    env::var_os("OUT_DIR")
        .map(PathBuf::from)
        .ok_or_else(|| io::Error::other("OUT_DIR is not set"))
}

/// Writes an expression of type `&[(&str, &str)]`: each file's path in the package, and its text.
fn embed(name: &str, mut files: Vec<PathBuf>, extensions: &[&str]) -> io::Result<()> {
    files.retain(|file| {
        file.is_file()
            && file
                .extension()
                .is_some_and(|found| extensions.iter().any(|wanted| found == *wanted))
    });
    files.sort();
    let pairs: String = files
        .iter()
        .map(|file| {
            format!("({file:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {file:?}))),\n")
        })
        .collect();
    fs::write(out_dir()?.join(name), format!("&[\n{pairs}]"))
}

fn watched(dir: &str) -> io::Result<Vec<PathBuf>> {
    println!("cargo::rerun-if-changed={dir}");
    children(Path::new(dir))
}

/// Leaves out hidden files, such as an editor's.
fn children(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    if dir.is_dir() {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                paths.push(entry.path());
            }
        }
    }
    Ok(paths)
}
