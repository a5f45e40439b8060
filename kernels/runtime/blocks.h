#pragma once

#include "runtime/types.h"

namespace echoic {

// Spreads a file's blocks over a matrix: a field at byte b of a block of column c goes to byte
// b * kUnit + c * its size. So one load gives that field of many columns, and no byte is added.
void pack_blocks(Workspace& work, const WeightRows& rows, Matrix& matrix);

}  // namespace echoic
