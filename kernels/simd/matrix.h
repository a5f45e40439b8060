// The ops on a Matrix, each through the scheme of its format.

template <class Body>
INLINE void with_scheme(Format format, const Body& body) {
  with_element(format, [&](auto element) { body(FloatScheme<decltype(element)>{}); });
}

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

inline void pack(Workspace& work, const WeightRows& rows, Matrix& matrix) {
  const size_t row_bytes = size_t(matrix.inputs) * element_bytes(rows.format);
  work.run(ceil_div(rows.count, kLanes), matrix.padded_inputs, [&](int task, float* values) {
    for (int row = task * kLanes; row < std::min(rows.count, (task + 1) * kLanes); ++row) {
      with_element(rows.format, [&](auto element) {
        widen_row<decltype(element)>(rows.data + row * row_bytes, matrix.inputs,
                                     matrix.padded_inputs, values);
      });
      with_scheme(matrix.format, [&](auto scheme) {
        scheme.pack_column(values, matrix, matrix.column(rows.first + row));
      });
    }
  });
}

// Reads the packed matrix, so that tied embeddings are stored once.
inline void embed(Workspace& work, const Matrix& table, const int* tokens, float scale, Rows out) {
  work.pool.run(out.count, [&](int row, int) {
    float* to = out[row];
    with_scheme(table.format, [&](auto scheme) { scheme.unpack_column(table, tokens[row], to); });
    for (int at = 0; at < out.width; at += kWidth) store(to + at, load(to + at) * scale);
  });
}

inline void linear(Workspace& work, Rows in, const Matrix& matrix, const LinearOptions& options,
                   Rows residual, Rows out) {
  with_scheme(matrix.format, [&](auto scheme) {
    linear_with<decltype(scheme)>(work, in, matrix, options, residual, out);
  });
}
