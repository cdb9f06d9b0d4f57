//! Lists the files that are compiled into `lever`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let mut scenarios = Vec::new();
    for area in watched("scenarios")?.iter().filter(|area| area.is_dir()) {
        scenarios.extend(children(area)?);
    }
    embed("scenarios.rs", scenarios, &["yaml"])?;
    embed("shipped.rs", watched("golden/results")?, &["json"])?;

    let (mut source, mut pending) =
        (vec!["Cargo.toml".into(), "Cargo.lock".into(), "build.rs".into()], watched("src")?);
    while let Some(path) = pending.pop() {
        pending.extend(children(&path)?);
        source.push(path);
    }
    embed("source.rs", source, &["toml", "lock", "rs", "sh", "yaml", "css", "asc"])
}

/// Writes an expression of type `&[(&str, &str)]`: each file's path in the package, and its text.
fn embed(name: &str, mut files: Vec<PathBuf>, extensions: &[&str]) -> io::Result<()> {
    files.retain(|file| {
        file.is_file()
            && file.extension().is_some_and(|found| extensions.iter().any(|wanted| found == *wanted))
    });
    files.sort();
    let pairs: String = files
        .iter()
        .map(|file| {
            format!("({file:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {file:?}))),\n")
        })
        .collect();
    let out = env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("OUT_DIR is not set"))?;
    fs::write(Path::new(&out).join(name), format!("&[\n{pairs}]"))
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
