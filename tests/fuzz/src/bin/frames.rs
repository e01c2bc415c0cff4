#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    dpucoll_agent::parsers::frames(bytes).unwrap();
});
