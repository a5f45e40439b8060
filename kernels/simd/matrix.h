// The ops on a Matrix, each through the scheme of its format.

template <class Element>
void widen_row(const char* from, int size, int padded_size, float* to) {
  int at = 0;
  for (; at + kWidth <= size; at += kWidth) {
    store(to + at, read_plain<Element>(from + at * Element::kBytes));
  }
  std::fill(to + at, to + padded_size, 0.f);
  if (at < size) {
    char tail[kWidth * Element::kBytes] = {};
    std::memcpy(tail, from + at * Element::kBytes, (size - at) * Element::kBytes);
    store(to + at, read_plain<Element>(tail));
  }
}

template <class Scheme>
void pack(Workspace& work, const WeightRows& rows, Matrix& matrix) {
  const size_t row_bytes = size_t(matrix.inputs) * element_bytes(rows.format);
  // Tasks end where runs of 16 columns do, so that threads seldom write to one cache line.
  const int skipped = rows.first % kLanes;
  work.run(ceil_div(skipped + rows.count, kLanes), matrix.padded_inputs,
           [&](int task, float* values) {
             const int end = std::min(rows.count, (task + 1) * kLanes - skipped);
             for (int row = std::max(0, task * kLanes - skipped); row < end; ++row) {
               with_element(rows.format, [&](auto element) {
                 widen_row<decltype(element)>(rows.data + row * row_bytes, matrix.inputs,
                                              matrix.padded_inputs, values);
               });
               Scheme::pack_column(values, matrix, matrix.column(rows.first + row));
             }
           });
}

// Reads the packed matrix, so that tied embeddings are stored once.
template <class Scheme>
void embed(Workspace& work, const Matrix& table, const int* tokens, float scale, Rows out) {
  work.pool.run(out.count, [&](int row, int) {
    float* to = out[row];
    Scheme::unpack_column(table, tokens[row], to);
    for (int at = 0; at < out.width; at += kWidth) store(to + at, load(to + at) * scale);
  });
}

template <class Scheme>
constexpr MatrixKernels kMatrixKernels{pack<Scheme>, embed<Scheme>, linear<Scheme>};

template <class Scheme>
constexpr MatrixKernels kBlockKernels{pack_blocks, embed<Scheme>, linear<Scheme>};
