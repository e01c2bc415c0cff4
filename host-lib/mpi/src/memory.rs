//! `MPI_Alloc_mem` gives registered memory.

use crate::abi::{ABI, SUCCESS, Word, store};
use crate::lifecycle::LAYER;
use dpucoll::Buffer;
use dpucoll_common::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;

static BUFFERS: Mutex<BTreeMap<Word, Buffer<u8>>> = Mutex::new(BTreeMap::new());

wrap!("Alloc_mem", (bytes, info, place), |host| {
    // Hints, such as an alignment, are the host MPI's to honour.
    let layer = LAYER.get().filter(|_| ABI.handle(info) == ABI.no_info && place != 0);
    let Some(mut buffer) = layer.and_then(|layer| layer.session.alloc::<u8>(bytes).ok()) else {
        return host();
    };
    let address = buffer.as_mut_ptr().expose_provenance();
    lock(&BUFFERS).insert(address, buffer);
    store(place, 0, address);
    SUCCESS
});

wrap!("Free_mem", (address), |host| {
    let buffer = lock(&BUFFERS).remove(&address);
    buffer.map_or_else(host, |_| SUCCESS)
});
