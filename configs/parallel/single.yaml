dp: 1
