//! The C API, installed and used as its header says.

use crate::command_line::dpucoll;
use dpucoll::{DataType, ErrorKind, Op};
use dpucoll_tests::case::Kind;
use dpucoll_tests::process::{assert_says, built, source, success};
use std::fmt::Debug;
use std::process::Command;
use strum::VariantArray;

/// Compiles with a shell command that finds the source in `$1`, and runs it on three ranks.
fn compile_and_run(compile: &str, file: &str) -> String {
    let prefix = tempfile::tempdir().unwrap();
    success(Command::new(source("host-lib/c/install")).arg(prefix.path()).arg(built("")));
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!("{compile} -Wall -Wextra -Wpedantic -Werror -o program"), "sh"])
        .arg(source(file));
    success(shell.current_dir(&prefix).env("PKG_CONFIG_PATH", "lib/pkgconfig"));
    success(
        dpucoll("run -n 3 --nodes 2 -- ./program")
            .current_dir(&prefix)
            .env("LD_LIBRARY_PATH", "lib"),
    )
}

#[test]
fn the_example_runs_as_c_and_as_cpp_and_linked_statically() {
    let version = env!("CARGO_PKG_VERSION");
    for compile in [
        &format!("cc -std=c99 \"$1\" $(pkg-config --cflags --libs 'dpucoll = {version}')"),
        "c++ -std=c++11 -x c++ \"$1\" $(pkg-config --cflags --libs dpucoll)",
        "rm lib/libdpucoll.so && cc \"$1\" $(pkg-config --static --cflags --libs dpucoll)",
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
