//! Compiles `proto/` with protox, so that a build needs no `protoc`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    // `proto` links to the repository's folder, and `cargo package` copies what it points to. A checkout without
    // symbolic links has a plain file there.
    let root = Path::new(if Path::new("proto").is_dir() { "proto" } else { "../../proto" });
    let package = root.join("metasrv/v1");
    println!("cargo::rerun-if-changed={}", package.display());

    let mut files = fs::read_dir(&package)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();

    let mut compiler = protox::Compiler::new([root])?;
    compiler.include_source_info(true).include_imports(true);
    compiler.open_files(files).map_err(|error| format!("{error:?}"))?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptor.bin"), compiler.encode_file_descriptor_set())?;

    tonic_prost_build::configure()
        .emit_rerun_if_changed(false)
        .enum_attribute(".", "#[non_exhaustive]")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
