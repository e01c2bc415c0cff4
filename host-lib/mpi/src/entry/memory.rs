//! `MPI_Alloc_mem` gives library buffers to a program that asks for them by name, and else the host MPI's memory.

use crate::host::{ABI, Code, SUCCESS, Word, Words, array, out};
use crate::job::JOB;
use dpucoll::Buffer;
use dpucoll_common::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;

static GIVEN: Mutex<BTreeMap<Word, Buffer<u8>>> = Mutex::new(BTreeMap::new());

fn asks_for_library_buffer(info: Word) -> bool {
    let (key, mut value, mut is_set) =
        (c"dpucoll_memory".as_ptr().expose_provenance(), [0u8; 16], 0i32);
    ![0, ABI.no_info].contains(&ABI.handle(info))
        && host!("Info_get", info, key, value.len() - 1, array(&mut value), out(&mut is_set))
            == SUCCESS
        && is_set != 0
        && value.starts_with(b"library\0")
}

/// An info is a hint, so without an agent the program gets ordinary memory.
fn allocate(bytes: Word, info: Word, place: Words) -> Option<Code> {
    let agent = JOB
        .get()?
        .agent
        .as_ref()
        .ok()
        .filter(|_| place.address() != 0 && asks_for_library_buffer(info))?;
    let mut buffer = agent.session.alloc::<u8>(bytes).ok()?;
    let start = array(&mut buffer);
    lock(&GIVEN).insert(start, buffer);
    place.set(0, start);
    Some(SUCCESS)
}

wrap!("Alloc_mem", (bytes, info, address), |host, place = Words[address; 1]| allocate(bytes, info, place).unwrap_or_else(host));
wrap!("Free_mem", (start), |host| {
    let given = lock(&GIVEN).remove(&start);
    given.map_or_else(host, |_| SUCCESS)
});
