// The memory that a cell's storage has while code outside the dispatcher holds its address: the cell's memory on the
// device, or its home. `addresses.h` decides for how long. All of this needs a `pool::Lock`.
#pragma once

#include "torch/pool/cell.h"

namespace memkit::pool {

struct Exposure {
  bool may_be_written;
  bool may_be_lent = false;
  bool is_crowding = false;         // Others need its room. On the CPU it gets borrowed pages then, if there are any.
  bool is_for_this_stream = false;  // The taker orders its work after the current stream's.
  bool must_be_on_device = false;   // Even if it is lent already.
};

// Gives the cell's storage memory that the storage owns.
void expose(const CellPtr& cell, Exposure wanted);
// For a CUDA graph, which may use the memory whenever it is replayed. Raises if the cell is not on the device.
void expose_for_good(const CellPtr& cell);
// Evicts a cell whose parts are about to be read from its home. A recipe is evaluated once, and not for each part.
void evict_to_read_in_parts(const CellPtr& cell);
// Lends it so that using it takes no room either, and counts `used_bytes` as moved.
// Returns false if there is no such memory.
bool lend_without_room(const CellPtr& cell, bool may_be_written, size_t used_bytes);
// Undoes either. The cell is resident or absent again.
void take_address_back(const CellPtr& cell, lazy::LazyStorage& storage);

// Must come before an operator on a cell that is exposed or lent.
void use_where_it_lies(const CellPtr& cell, bool writes);
bool takes_room_when_used(const Cell& cell);
// Whether the storage has been given other memory, as by resizing it or sharing it with another process.
bool has_other_memory(const Cell& cell);

// A stand-in is a range of addresses with no memory behind it, which tells one storage from another.
void give_stand_in(const CellPtr& cell);
// Must come after an operator, which has had the real address.
void restore_stand_in(const CellPtr& cell);
void take_stand_in_back(Cell& cell, lazy::LazyStorage& storage);

}  // namespace memkit::pool
