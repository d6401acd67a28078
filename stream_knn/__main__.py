from stream_knn.cli import main

main()
