//! The C API, installed and used as its header says.

use dpucoll::{DataType, ErrorKind, Op};
use dpucoll_tests::case::Kind;
use dpucoll_tests::process::{assert_says, built, failure, source, success};
use std::fmt::Debug;
use std::process::Command;
use strum::VariantArray;

/// Compiles with a shell command that finds the source in `$1`, and runs it on three ranks.
fn compile_and_run(compile: &str, file: &str) -> String {
    let (_prefix, mut run) = compiled(compile, file);
    success(&mut run)
}

fn compiled(compile: &str, file: &str) -> (tempfile::TempDir, Command) {
    let prefix = tempfile::tempdir().unwrap();
    success(Command::new(source("host-lib/c/install")).arg(prefix.path()).arg(built("")));
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!("{compile} -Wall -Wextra -Wpedantic -Werror -o program"), "sh"])
        .arg(source(file));
    success(shell.current_dir(&prefix).env("PKG_CONFIG_PATH", "lib/pkgconfig"));
    let mut run = Command::new(prefix.path().join("bin/dpucoll"));
    run.args("run -n 3 --nodes 2 -- ./program".split(' '));
    run.current_dir(&prefix).env("LD_LIBRARY_PATH", "lib");
    (prefix, run)
}

#[test]
fn on_a_stand_in_for_the_cuda_driver_streams_and_replays_are_right_and_a_failed_replay_ends_the_process()
 {
    let (_prefix, mut run) = compiled(
        "cc -shared -fPIC \"${1%/*}/../lab/cuda_stand_in.c\" -o lib/libcuda.so.1 -Wl,-soname,libcuda.so.1 && \
         ln -s libcuda.so.1 lib/libcuda.so && cc \"$1\" $(pkg-config --cflags --libs dpucoll) -lcuda",
        "tests/programs/cuda_streams.c",
    );
    assert_eq!(success(run.env("DPUCOLL_CUDA", "1")), "passed\n".repeat(3));
    let printed = failure(run.env("FAILS", "1"));
    assert_says(&printed, &["a collective in a CUDA graph failed", "abort"]);
    assert!(!printed.contains("passed"));
}

#[test]
fn the_example_runs_as_c_and_as_cpp_and_linked_statically() {
    let version = env!("CARGO_PKG_VERSION");
    for compile in [
        &format!("cc -std=c99 \"$1\" $(pkg-config --cflags --libs 'dpucoll = {version}')"),
        "c++ -std=c++11 -x c++ \"$1\" $(pkg-config --cflags --libs dpucoll)",
        "rm lib/libdpucoll.so* && cc \"$1\" $(pkg-config --static --cflags --libs dpucoll)",
    ] {
        assert_eq!(
            compile_and_run(compile, "host-lib/c/example.c").matches("the sum is 6\n").count(),
            3
        );
    }
}

#[test]
fn every_function_works_and_refuses_mistakes() {
    let printed = compile_and_run(
        "cc \"$1\" $(pkg-config --cflags --libs dpucoll)",
        "tests/programs/c_api.c",
    );
    assert_eq!(printed, concat!(env!("CARGO_PKG_VERSION"), "\n").repeat(3));
}

#[test]
fn the_headers_numbers_are_the_librarys() {
    fn check<T: Debug + Copy>(values: &[T], number: fn(T) -> u16) {
        let header = std::fs::read_to_string(source("host-lib/c/include/dpucoll.h"))
            .unwrap()
            .replace('_', "")
            .replace([',', '\n'], " ");
        values.iter().for_each(|value| {
            assert_says(
                &header,
                &[&format!("DPUCOLL{value:?} = {} ", number(*value)).to_uppercase()],
            )
        });
    }
    check(Kind::VARIANTS, |kind| kind as u16);
    check(&DataType::documented().collect::<Vec<_>>(), |dtype| dtype as u16);
    check(Op::VARIANTS, |op| op as u16);
    check(ErrorKind::VARIANTS, |kind| kind as u16);
}

#[test]
fn cmake_finds_the_installed_library_and_the_command_finds_its_layers() {
    let folder = tempfile::tempdir().unwrap();
    success(
        Command::new(source("host-lib/c/install")).arg(folder.path().join("usr")).arg(built("")),
    );
    let project = format!(
        "cmake_minimum_required(VERSION 3.16)\nproject(sum C)\nfind_package(dpucoll {} EXACT REQUIRED)\n\
         add_executable(sum {:?})\ntarget_link_libraries(sum PRIVATE dpucoll::dpucoll)\n",
        env!("CARGO_PKG_VERSION"),
        source("host-lib/c/example.c")
    );
    std::fs::write(folder.path().join("CMakeLists.txt"), project).unwrap();
    let line = "cmake -B build -DCMAKE_PREFIX_PATH=$PWD/usr && cmake --build build && readelf -d build/sum && \
        usr/bin/dpucoll run -n 3 -- build/sum && usr/bin/dpucoll run --mpi -- printenv LD_PRELOAD";
    assert_says(
        success(Command::new("sh").args(["-c", line]).current_dir(&folder)),
        &["[libdpucoll.so.0]", "the sum is 6", "lib/dpucoll/libdpucoll_mpi.so"],
    );
}

/// How a C++ compiler is to name the class of a Rust type, for the calling convention.
fn class_of(rust: &str) -> &'static str {
    match rust.trim() {
        "" => "void",
        "Status" | "i32" => "int32_t",
        "u32" => "uint32_t",
        "i64" => "int64_t",
        "u64" | "usize" => "uint64_t",
        other => {
            assert!(
                ["*", "Option<&", "Option<Box<", "Out<"]
                    .iter()
                    .any(|start| other.starts_with(start)),
                "{other}"
            );
            "void *"
        }
    }
}

#[test]
fn the_headers_functions_and_arguments_are_those_of_the_source() {
    let files = std::fs::read_dir(source("host-lib/c/src")).unwrap();
    let rust: String =
        files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let mut checks = String::from(
        "#include <dpucoll.h>\n#include <type_traits>\n\
         template <class T> using Class = std::conditional_t<std::is_pointer_v<T>, void *, T>;\n\
         template <class R, class... A> auto shape(R (*)(A...)) -> Class<R> (*)(Class<A>...);\n",
    );
    let functions: Vec<_> =
        rust.split("extern \"C\" fn ").skip(1).map(|rest| rest.split_once('(').unwrap()).collect();
    for (name, rest) in &functions {
        let (parameters, result) = rest.split_once('{').unwrap().0.rsplit_once(')').unwrap();
        let types =
            parameters.split(": ").skip(1).map(|own| class_of(own.split(',').next().unwrap()));
        let (result, types) =
            (class_of(&result.replace("->", "")), types.collect::<Vec<_>>().join(", "));
        checks += &format!(
            "static_assert(std::is_same_v<decltype(shape({name})), {result} (*)({types})>);\n"
        );
    }
    let mut offset = 0;
    for field in rust
        .split_once("pub struct Args {")
        .unwrap()
        .1
        .split('}')
        .next()
        .unwrap()
        .split_terminator(",\n")
    {
        let (name, bytes) = field
            .split_once(": ")
            .map(|(name, own)| (name, if own.ends_with("32") { 4 } else { 8 }))
            .unwrap();
        checks += &format!(
            "static_assert(offsetof(dpucoll_args, {name}) == {offset} && sizeof(dpucoll_args::{name}) == {bytes});\n"
        );
        offset += bytes;
    }
    let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
    std::fs::write(&file, format!("{checks}static_assert(sizeof(dpucoll_args) == {offset});"))
        .unwrap();
    success(
        Command::new("c++")
            .args(["-std=c++17", "-fsyntax-only", "-I"])
            .arg(source("host-lib/c/include"))
            .arg(file.path()),
    );

    let header = std::fs::read_to_string(source("host-lib/c/include/dpucoll.h")).unwrap();
    let declared = header.split('(').filter_map(|before| before.rsplit([' ', '*']).next());
    for name in declared.filter(|name| name.starts_with("dpucoll_") && *name != "dpucoll_args_new")
    {
        assert!(functions.iter().any(|function| function.0 == name), "nothing defines {name}");
    }
}

/// The system's libibverbs, loaded early, would break an MPI that brings its own.
#[test]
fn the_preloaded_layer_needs_only_the_c_library() {
    let dynamic = success(Command::new("readelf").arg("-d").arg(built("libdpucoll_mpi.so")));
    let is_ours =
        |line: &&str| ["[libc.", "[libm.", "[ld-linux"].iter().any(|name| line.contains(name));
    let (basic, others): (Vec<_>, Vec<_>) =
        dynamic.lines().filter(|line| line.contains("(NEEDED)")).partition(is_ours);
    assert!(!basic.is_empty() && others.is_empty(), "{others:?}");
}

#[test]
fn the_preloaded_layer_stands_in_front_of_no_allocator_or_memory_call() {
    let mut symbols = Command::new("nm");
    let defined = success(symbols.args(["-D", "--defined-only"]).arg(built("libdpucoll_mpi.so")));
    let is_ours = |name: &&str| {
        ["MPI", "PMPI", "__wrap_ibv_", "dpucoll_", "dlsym"].iter().any(|own| name.starts_with(own))
    };
    let (ours, others): (Vec<_>, Vec<_>) =
        defined.lines().filter_map(|line| line.rsplit(' ').next()).partition(is_ours);
    assert!(!ours.is_empty() && others.is_empty(), "{others:?}");
}
